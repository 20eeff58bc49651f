"""What `kanext compare` does with its arguments."""

import os
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from kanext import atomic
from kanext.compare import protocol, report, tasks
from kanext.errors import UserError
from kanext.progress import Reporter

MAX_REPEATS = 1000


def run(arguments: Namespace) -> None:
    if not 1 <= arguments.repeats <= MAX_REPEATS:
        raise UserError(f"--repeats must be from 1 to {MAX_REPEATS}, got {arguments.repeats}")
    if not 0 <= arguments.seed < 2**31:
        raise UserError(f"--seed must be from 0 to 2**31 - 1, got {arguments.seed}")
    output_directory = Path(os.path.expanduser(arguments.out))
    report.check_no_report(output_directory)
    atomic.check_writable(output_directory)
    options = {field.name: getattr(arguments, field.name) for field in fields(tasks.Options)}
    task = tasks.load(arguments.source, tasks.Options(**options))
    output_directory.mkdir(parents=True, exist_ok=True)
    reporter = Reporter()
    for note in task.notes:
        reporter.say(f"note: {note}")
    with reporter.stage("tuning", protocol.count_steps(task, arguments.repeats)) as stage:
        scores = protocol.compare(task, arguments.repeats, arguments.seed, stage.advance)
        stage.result = f"{len(task.y)} samples"
    try:
        report.write_files(task, scores, output_directory)
    finally:  # a failure of either output does not lose the other
        report.print_table(task, scores)
    reporter.say(f"Wrote {' and '.join(report.FILES)} to {output_directory}")
