"""`kanext run`."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from kanext import atomic
from kanext.data import expand_home
from kanext.errors import UserError
from kanext.progress import Reporter
from kanext.study import cells, launchers, loading, plan, results, slurm, table
from kanext.study.record import Cell
from kanext.study.store import CellStore


def run(arguments: Namespace) -> None:
    if arguments.out is None and not arguments.dry_run:
        raise UserError("give a folder for the results: --out DIR")
    study, home = loading.load(arguments.study)
    folder = arguments.out and expand_home(arguments.out)
    if not arguments.dry_run:
        atomic.check_writable(folder)
    if arguments.slurm:  # the devices are on other machines
        slurm.check_available(study.slurm)
    devices = [] if arguments.slurm else plan.devices(study.device)
    places = plan.Places(home, expand_home(arguments.data or home).absolute())
    try:
        ready = plan.prepare(study, places, download=arguments.download)
    except plan.AbsentDataError:
        if arguments.dry_run:  # what would run is worth knowing before a download
            _list([task.cell for task in cells.tasks(study, defaultdict(str), defaultdict(str))])
        raise
    reporter = Reporter()
    for name, dataset in ready.datasets.items():
        reporter.say(f"{name}: {dataset.summary()}")
    for warning in ready.record.warnings:
        reporter.say(f"kanext: warning: {warning}")
    if arguments.dry_run:
        _list(ready.record.cells, folder)
        return

    with results.claim(folder):
        store = results.Results(folder, ready.record)
        if previous := store.start():
            reporter.say(f"Moved the earlier results to {previous}")
        todo = [task for task in ready.tasks if CellStore(folder, task.cell).missing()]
        for task in todo:
            atomic.check_writable(CellStore(folder, task.cell).path)
        if done := len(ready.tasks) - len(todo):
            reporter.say(f"{done} of {len(ready.tasks)} cells are done already")
        sweep = launchers.Sweep(ready, todo, store, reporter)
        try:
            sweep.submit() if arguments.slurm else sweep.run_on(devices)
        finally:
            table.print_tables(store.rows)
            reporter.say(f"Rows written to {store.path}: {len(store.rows)}")
    failed = [each for task in todo if (each := CellStore(folder, task.cell)).missing()]
    if failed:
        lines = "".join(f"\n  {s.cell.title}: {s.failure()} ({s.error})" for s in failed)
        raise UserError(
            f"{len(failed)} of {len(ready.tasks)} cells failed; "
            f"the same command tries them again:{lines}"
        )


def _list(listed: list[Cell], folder: Path | None = None) -> None:
    untrained = rows = 0
    for cell in listed:
        store = CellStore(folder, cell) if folder else None
        missing = len(store.missing() if store else cell.trials)
        train = bool(missing) and not (store and store.weights.exists())
        missing = len(cell.trials) if train else missing
        work = f"{'train, ' * train}score {missing} of {len(cell.trials)}" if missing else "done"
        print(f"{cell.title}: {work}")
        untrained, rows = untrained + train, rows + missing
    print(f"{len(listed)} cells: {untrained} to train, {rows} rows to score")
