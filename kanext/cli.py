"""The `kanext` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from kanext.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    arguments = _parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # its encoding may lack a name's characters
            stream.reconfigure(errors="backslashreplace")
    try:
        if arguments.command == "doctor":
            from kanext import doctor

            return 0 if doctor.examine(arguments.report) else 1
        if arguments.command == "compare":
            from kanext.compare import command

            command.run(arguments)
        elif arguments.command == "report":
            from kanext.study.report import write

            print(write(arguments.folder, arguments.show))
        else:
            from kanext.study.command import run

            run(arguments)
    except (UserError, OSError, FloatingPointError) as error:
        print(f"kanext: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("kanext: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kanext", description="Train Kolmogorov-Arnold networks and test their robustness."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a study's models, attack them, and write DIR/results.csv"
    run = commands.add_parser(
        "run", help=summary, description=summary, epilog="example: kanext run demo --out runs/demo"
    )
    _add_run_arguments(run)
    summary = "write a study's results as DIR/report.html, and its tables under DIR/tables"
    report = commands.add_parser("report", help=summary, description=summary)
    report.add_argument("folder", metavar="DIR", type=Path, help="the --out folder of kanext run")
    report.add_argument(
        "--show",
        metavar="ATTACK",
        help='the attack in the t-SNE plots, such as "PGD 8/255" (default: one that fools half)',
    )
    summary = "compare KANs with MLPs and simple baselines on a table of data"
    _add_compare_arguments(commands.add_parser("compare", help=summary, description=summary))
    summary = "list this install's kernels, check them against the reference, and time them"
    commands.add_parser("doctor", help=summary, description=summary).add_argument(
        "--report", type=Path, metavar="FILE", help="also write the report to this file"
    )
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", metavar="STUDY", help="a TOML study file, or a preset: demo, paper, paper-budget")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="the folder for results; work that it holds already is not done again",
    )
    add(
        "--data",
        metavar="FOLDER",
        type=Path,
        help="where the study's data paths start (default: the study file's folder)",
    )
    add("--download", action="store_true", help="fetch GTSRB or BTSD if it is missing")
    add("--dry-run", action="store_true", help="check the study and list its cells; train nothing")
    add("--slurm", action="store_true", help="run each cell as a Slurm job, and wait for them")


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DATA", help="a CSV file, or one of squares, cubes and wine")
    add("--out", metavar="DIR", type=Path, required=True, help="the folder for the table and plot")
    add("--target", metavar="COLUMN", help="what to predict (default: the last column)")
    add(
        "--task",
        choices=["regression", "classification", "forecast"],
        help="default: told from the target",
    )
    add("--ignore", metavar="COLUMN", action="append", default=[], help="leave it out; repeatable")
    add(
        "--include",
        metavar="COLUMN",
        action="append",
        default=[],
        help="use it as an input although it looks like an identifier; repeatable",
    )
    add("--group", metavar="COLUMN", help="rows with the same value in it stay in one fold")
    add("--delimiter", metavar="CHARACTER", help="one character or 'tab', if the file is ambiguous")
    add("--decimal", metavar="MARK", help="'.' or ',', if the file is ambiguous")
    add("--header-line", metavar="N", type=int, help="the line of the column names, or 0 for none")
    add("--labels", choices=["exact", "normalized"], help="whether 'Aa' and 'aa' differ or merge")
    add(
        "--time", metavar="COLUMN", help="what orders the rows in time (default: a column of dates)"
    )
    add("--shuffle", action="store_true", help="split at random although the rows have times")
    add("--window", type=int, default=3, help="the rows that a forecast looks back (default: 3)")
    add("--repeats", type=int, default=2, help="of the whole protocol (default: 2)")
    add("--seed", type=int, default=0, help="for splits and start values (default: 0)")
