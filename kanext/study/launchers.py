"""Where cells run: in this process, in one process per GPU, or as Slurm jobs."""

import multiprocessing
from collections.abc import Callable, Sequence
from contextlib import closing, redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from kanext.errors import UserError
from kanext.progress import Reporter
from kanext.study import slurm
from kanext.study.cells import Task
from kanext.study.factories import check_digests
from kanext.study.plan import Places, Plan, devices, prepare
from kanext.study.results import Results
from kanext.study.schema import Study
from kanext.study.store import CellStore
from kanext.study.worker import Worker, noting_failure


@dataclass(frozen=True)
class Job:
    """One cell for another process, which loads the data and the model for itself."""

    study: Study
    places: Places
    task: Task
    folder: Path
    file_digests: dict[Path, str]  # of the files that the model depends on

    def __call__(self) -> None:
        task, store, reporter = self.task, CellStore(self.folder, self.task.cell), Reporter()
        with (
            store.claim(),
            store.log.open("a", encoding="utf-8", errors="backslashreplace") as log,
            redirect_stderr(log),
            noting_failure(store, "starting", reporter),
        ):
            alone = {"datasets": [task.dataset], "models": [task.model], "seeds": [task.cell.seed]}
            plan = prepare(self.study.model_copy(update=alone), self.places)
            if plan.record.datasets[task.cell.dataset].fingerprint != task.recipe["data"]:
                raise UserError("the data changed after the run began")
            check_digests(self.file_digests)
            device = devices(self.study.device)[0]
            if device.type == "cuda":
                torch.cuda.set_device(device)
            Worker(plan, task, store, device, reporter).work()

    def checkpoint(self) -> Any:
        """submitit's hook: queue the job again when its time is up or it is pre-empted."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


@dataclass(frozen=True)
class Sweep:
    """The `tasks` of `plan` that are still to do."""

    plan: Plan
    tasks: Sequence[Task]
    results: Results
    reporter: Reporter

    def run_on(self, places: Sequence[torch.device]) -> None:
        if len(places) > 1 and len(self.tasks) > 1:
            self._in_processes(places)
            return
        for number, task in enumerate(self.tasks, 1):
            self.reporter.say(f"[{number}/{len(self.tasks)}] {task.cell.title}, {places[0]}")
            store = CellStore(self.results.folder, task.cell)
            with store.claim():
                worker = Worker(self.plan, task, store, places[0], self.reporter)
                worker.work(partial(self.results.update, task.cell))
            self.results.update(task.cell)

    def _in_processes(self, places: Sequence[torch.device]) -> None:
        """A new process for each cell, so that a crash takes no other cell with it."""
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        waiting, free, finish = list(self.tasks), list(places), self._counter()
        running: dict[Any, tuple[Any, Task, torch.device]] = {}
        self.reporter.say(f"Running {len(waiting)} cells on {', '.join(map(str, places))}")
        try:
            while waiting or running:
                while waiting and free:
                    task, device = waiting.pop(0), free.pop(0)
                    study = self.plan.study.model_copy(update={"device": str(device)})
                    process = context.Process(target=replace(self._job(task), study=study))
                    process.start()
                    running[process.sentinel] = process, task, device
                for sentinel in wait(list(running)):
                    process, task, device = running.pop(sentinel)
                    process.join()
                    free.append(device)
                    finish(task, f"its process ended with the status {process.exitcode}")
        finally:
            for process, _, _ in running.values():
                process.terminate()
                process.join()

    def submit(self) -> None:
        study, finish = self.plan.study, self._counter()
        ended_jobs = slurm.run_jobs(
            [self._job(task) for task in self.tasks],
            study.slurm,
            uses_gpu=study.device != "cpu",
            log_directory=self.results.folder.resolve() / "slurm",
            log=self.reporter.say,
        )
        with closing(ended_jobs):
            for index, stderr_path in ended_jobs:
                finish(self.tasks[index], f"its job ended early; see {stderr_path}")

    def _job(self, task: Task) -> Job:
        # Or a job that dies before it claims its cell would be blamed on an earlier run's error.
        CellStore(self.results.folder, task.cell).error.unlink(missing_ok=True)
        digests = self.plan.factories[task.cell.dataset, task.cell.model].file_digests
        return Job(self.plan.study, self.plan.places, task, self.results.folder.resolve(), digests)

    def _counter(self) -> Callable[[Task, str], None]:
        """A function that takes in another process's cell, and `why` if that left no error."""
        numbers = count(1)

        def finish(task: Task, why: str) -> None:
            store = CellStore(self.results.folder, task.cell)
            if store.missing() and not store.failure():
                # With no claim: waiting for another worker here would hold up all other cells.
                store.path.mkdir(parents=True, exist_ok=True)
                store.error.write_text(f"{why}\n", "utf-8", "backslashreplace")
            self.results.update(task.cell)
            state = "failed" if store.missing() else "done"
            self.reporter.say(f"[{next(numbers)}/{len(self.tasks)}] {task.cell.title}: {state}")

        return finish
