"""Progress on standard error: a line for each finished stage, and a bar on a terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


@dataclass
class Stage:
    """Call `advance` with each batch's size, and set `result` for the closing line."""

    advance: Callable[[int], None]
    result: str = ""


class Reporter:
    def __init__(self) -> None:
        self._console = Console(stderr=True)

    def say(self, text: str) -> None:
        """Print `text` as it is: no markup, no wrapping."""
        self._console.out(text, highlight=False)

    @contextmanager
    def stage(self, label: str, total: int) -> Iterator[Stage]:
        """A piece of work on `total` samples."""
        start = time.perf_counter()
        with Progress(
            "  {task.description:<16}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing takes the interpreter away from the training loop
            disable=not self._console.is_interactive,
        ) as progress:
            stage = Stage(partial(progress.advance, progress.add_task(label, total=total)))
            yield stage
        self.say(f"  {label:<16} {stage.result:<17} {time.perf_counter() - start:6.1f} s")
