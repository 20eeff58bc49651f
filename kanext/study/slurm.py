"""Submit jobs within the cluster's limits, and detect when they end."""

import os
import re
import subprocess
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from shutil import which
from typing import Any

from kanext.errors import UserError
from kanext.study.schema import SlurmSpec

_JOB_NAME = "kanext"
_POLL_SECONDS = 0.5  # for result files
_QUERY_SECONDS = 30  # for Slurm's controller
_MAX_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1001
_LIMIT_ERROR = re.compile(r"job array|MaxSubmit|submit limit", re.IGNORECASE)
# Every other state, such as SUSPENDED or CONFIGURING, is that of a job that may still run.
_FINAL_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)


def check_available(spec: SlurmSpec) -> None:
    if not find_spec("submitit"):
        raise UserError('--slurm needs submitit: pip install "kanext[slurm]"')
    for command in ("sbatch", "srun") if spec.cluster == "slurm" else ():
        if not which(command):
            raise UserError(f"--slurm needs Slurm's {command}, which is not on this machine's PATH")


def run_jobs(
    functions: Sequence[Callable[[], None]],
    spec: SlurmSpec,
    *,
    uses_gpu: bool,
    log_directory: Path,
    log: Callable[[str], None],
) -> Generator[tuple[int, Path]]:
    """Run each function as a job, and yield its index and its stderr file when it ends.

    Closing the generator cancels the remaining jobs.
    """
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    executor = _create_executor(spec, uses_gpu, log_directory)
    is_local, monitor = spec.cluster == "local", _JobMonitor()
    pending, running = deque(range(len(functions))), dict[int, Any]()
    array_size, is_queue_full = 1 if is_local else _MAX_ARRAY_SIZE, False
    try:
        while pending or running:
            size = min(array_size, len(pending))
            # at_once limits each array, so several may only overlap if they fit into it together.
            if size and not is_queue_full and (not running or len(running) + size <= spec.at_once):
                try:
                    jobs = executor.submit_array([functions[i] for i in islice(pending, size)])
                except (FailedJobError, FailedSubmissionError) as error:
                    if not _LIMIT_ERROR.search(str(error)) or (size == 1 and not running):
                        raise UserError(f"Slurm refused the jobs: {error}") from error
                    array_size, is_queue_full = max(size // 2, 1), size == 1
                    continue
                running |= {pending.popleft(): job for job in jobs}
                log(f"Submitted {len(jobs)} jobs from {jobs[0].job_id} on; logs: {log_directory}")
                continue
            time.sleep(_POLL_SECONDS)
            ended_ids = () if is_local else monitor.poll([job.job_id for job in running.values()])
            for index, job in list(running.items()):
                # For a Slurm job, submitit's done() is also true while it is suspended.
                has_result = job.done() if is_local else job.paths.result_pickle.exists()
                if has_result or job.job_id in ended_ids:
                    del running[index]
                    is_queue_full = False
                    yield index, job.paths.stderr
    finally:
        for job in running.values():
            job.cancel(check=False)


def _create_executor(spec: SlurmSpec, uses_gpu: bool, log_directory: Path) -> Any:
    import submitit

    executor = submitit.AutoExecutor(log_directory, spec.cluster, slurm_max_num_timeout=20)
    names = spec.model_dump(include={"partition", "account", "qos", "constraint"})
    needs_gpu = (uses_gpu and spec.cluster == "slurm") if spec.gpus is None else spec.gpus
    executor.update_parameters(
        name=_JOB_NAME,
        timeout_min=spec.minutes,
        cpus_per_task=spec.cpus,
        mem_gb=spec.memory_gb,
        slurm_array_parallelism=spec.at_once,
        **({"gpus_per_node": 1} if needs_gpu else {}),
        **{f"slurm_{key}": name for key, name in names.items() if name},
    )
    return executor


class _JobMonitor:
    """Finds the jobs that ended without a result file."""

    def __init__(self) -> None:
        self._next_query_time, self._ended_ids = time.monotonic(), set[str]()

    def poll(self, job_ids: Collection[str]) -> set[str]:
        """Return the jobs that had ended in two successive queries.

        The delay lets Slurm requeue a job, and a network file system show its last files.
        """
        if time.monotonic() < self._next_query_time:
            return set()
        previous_ids, self._ended_ids = self._ended_ids, _query_ended_jobs(job_ids)
        self._next_query_time = time.monotonic() + _QUERY_SECONDS
        return previous_ids & self._ended_ids


def _query_ended_jobs(job_ids: Collection[str]) -> set[str]:
    """squeue needs no accounting, and forgets ended jobs. sacct answers if squeue fails."""
    options = ["--all", "--array", "--states=all", f"--name={_JOB_NAME}", "--format=%i|%T"]
    states, default_state = _query_states(["squeue", *options]), "COMPLETED"
    if states is None:
        array_ids = ",".join({job_id.partition("_")[0] for job_id in job_ids})
        states = _query_states(["sacct", "-o", "JobID,State", "--parsable2", "-j", array_ids]) or {}
        default_state = "PENDING"
    return {id_ for id_ in job_ids if states.get(id_, default_state).startswith(_FINAL_STATES)}


def _query_states(command: list[str]) -> dict[str, str] | None:
    """Return the states by job ID, or None if `command` fails."""
    # SQUEUE_PARTITION and similar variables would hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    try:
        output = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True, timeout=120
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return dict(re.findall(r"^ *(\w+)\|(\w+)", output, re.MULTILINE))
