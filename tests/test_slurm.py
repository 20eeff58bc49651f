"""`kanext run --slurm`, with the real submitit and mock Slurm executables."""

import os
import pickle
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from studies import read_csv, run, write_data

from kanext.study import slurm

MODELS = '[{ name = "mlp", widths = [2] }]'
# `queue` has a line "ID|STATE" for each job. sbatch refuses jobs with Slurm's own messages.
SCRIPTS = {
    "sbatch": r"""
        refuse() { echo "sbatch: error: Batch job submission failed: $1" >&2; exit 1; }
        [ -n "$SBATCH_ERROR" ] && refuse "$SBATCH_ERROR"
        last=$(sed -n 's/^#SBATCH --array=0-\([0-9]*\).*/\1/p' "$1")
        [ "${last:-0}" -ge "${MAX_ARRAY_SIZE:-1001}" ] && refuse "Invalid job array specification"
        [ $(($(wc -l < queue) + ${last:-0})) -ge "${MAX_SUBMIT_JOBS:-9999}" ] &&
            refuse "Job violates accounting/QOS policy (job submit limit, user's size limits)"
        echo >> submissions
        id=$(($(wc -l < submissions)))
        if [ -z "$last" ]; then echo "$id|PENDING"; else
            for index in $(seq 0 "$last"); do echo "${id}_$index|PENDING"; done
        fi >> queue
        echo "Submitted batch job $id"
    """,
    "squeue": '[ -n "$SQUEUE_PARTITION" ] && exit 0; echo "JOBID|STATE"; cat queue',
    "sacct": 'echo "JobID|State"; cat queue',
    "scancel": 'echo "$1" >> cancelled',
    "srun": "exit 1",
}


class MockCluster:
    """`on_poll` runs in place of each sleep of the launcher, which advances a virtual clock."""

    def __init__(self):
        self.seconds, self.queue_lengths, self.on_poll = 0, [], self.run_next_job

    def sleep(self, seconds):
        self.seconds += 20
        assert self.seconds < 2000, "the launcher does not return"
        self.queue_lengths.append(len(self.get_job_ids()))
        self.on_poll()

    def get_job_ids(self):
        return [line.partition("|")[0] for line in Path("queue").read_text().splitlines()]

    def set_state(self, state):
        Path("queue").write_text("".join(f"{job_id}|{state}\n" for job_id in self.get_job_ids()))

    def run_next_job(self):
        job_id = self.get_job_ids()[0]
        pickle.loads(Path(f"out/slurm/{job_id}_submitted.pkl").read_bytes()).result()
        Path(f"out/slurm/{job_id}_0_result.pkl").touch()
        Path("queue").write_text(Path("queue").read_text().partition("\n")[2])

    def break_command(self, name):
        Path("bin", name).write_text("#!/bin/sh\nexit 1\n")


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_data()
    Path("queue").touch()
    Path("bin").mkdir()
    for name, script in SCRIPTS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    cluster = MockCluster()
    clock = SimpleNamespace(sleep=cluster.sleep, monotonic=lambda: cluster.seconds)
    monkeypatch.setattr(slurm, "time", clock)
    return cluster


def submit(**keys):
    return run("--slurm", **{"models": MODELS, "epochs": "1", "attacks": "[]"} | keys)


@pytest.mark.parametrize("broken_command", ["squeue", "sacct"])
def test_launcher_waits_through_every_transient_state(cluster, monkeypatch, broken_command):
    cluster.break_command(broken_command)
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    lasting_states = ["SUSPENDED", "CONFIGURING", "STOPPED", "REQUEUE_HOLD", "RESIZING"]
    states = [state for state in lasting_states for _ in range(5)]
    states += ["NODE_FAIL"] * 2 + ["PENDING"] * 5  # requeued after one query
    cluster.on_poll = lambda: cluster.set_state(states.pop(0)) if states else cluster.run_next_job()
    assert submit() == 0
    assert len(read_csv()) == 1


@pytest.mark.parametrize("broken_command", ["squeue", "sacct"])
@pytest.mark.parametrize("state", ["OUT_OF_MEMORY", "CANCELLED by 0", "PREEMPTED"])
def test_job_killed_after_suspension_is_reported(cluster, capsys, broken_command, state):
    cluster.break_command(broken_command)
    cluster.on_poll = lambda: cluster.set_state("SUSPENDED" if cluster.seconds < 200 else state)
    assert submit() == 1
    assert cluster.seconds >= 200
    assert "seed 0: its job ended early" in capsys.readouterr().err


def test_vanished_job_is_reported_without_accounting_and_without_cell_lock(cluster, capsys):
    assert submit() == 0
    (cell_directory,) = Path("out/cells").iterdir()
    shutil.rmtree(cell_directory / "scores")
    (cell_directory / "error.txt").write_text("an earlier error")
    cluster.break_command("sacct")
    cluster.on_poll = lambda: Path("queue").write_text("")
    # In one thread, filelock raises where it would otherwise block.
    with FileLock(cell_directory / ".lock"):
        assert submit() == 1
    assert "seed 0: its job ended early" in capsys.readouterr().err


def test_launcher_waits_while_controller_is_down(cluster):
    cluster.break_command("squeue")
    cluster.break_command("sacct")
    cluster.on_poll = lambda: cluster.seconds > 200 and cluster.run_next_job()
    assert submit() == 0


@pytest.mark.parametrize(
    ("limit", "value", "at_once", "max_queue_length"),
    [("MAX_ARRAY_SIZE", 2, 4, 4), ("MAX_ARRAY_SIZE", 2, 32, 5), ("MAX_SUBMIT_JOBS", 3, 32, 3)],
)
def test_study_larger_than_cluster_limit_runs(
    cluster, monkeypatch, limit, value, at_once, max_queue_length
):
    monkeypatch.setenv(limit, str(value))
    assert submit(seeds="[0, 1, 2, 3, 4]", slurm=f"{{ at_once = {at_once} }}") == 0
    assert [row["seed"] for row in read_csv()] == list("01234")
    assert max(cluster.queue_lengths) == max_queue_length
    assert len(list(Path("out/slurm").glob("*_result.pkl"))) == 5


def test_job_refuses_model_file_that_changed_after_submission(cluster, capsys):
    Path("slurm_net.py").write_text(
        "from torch import nn\n"
        "def build(**_): return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))\n"
    )

    def edit_and_run():
        Path("slurm_net.py").write_text(Path("slurm_net.py").read_text().replace("2)", "2, False)"))
        cluster.run_next_job()

    cluster.on_poll = edit_and_run
    assert submit(models='["slurm_net:build"]') == 1
    assert "slurm_net.py changed after the run began" in capsys.readouterr().err


def test_interrupt_cancels_remaining_jobs(cluster):
    def interrupt_after_first_job():
        if cluster.seconds > 20:
            raise KeyboardInterrupt
        cluster.run_next_job()

    cluster.on_poll = interrupt_after_first_job
    assert submit(seeds="[0, 1, 2]") == 130
    assert Path("cancelled").read_text().split() == ["1_1", "1_2"]


@pytest.mark.parametrize("message", ["Invalid partition name", "AssocMaxSubmitJobLimit"])
def test_refusal_by_sbatch_is_a_user_error(monkeypatch, capsys, message):
    monkeypatch.setenv("SBATCH_ERROR", message)
    assert submit(seeds="[0, 1]") == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "Slurm refused the jobs" in last_line and message in last_line


def test_missing_sbatch_is_named(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert submit() == 1
    assert "needs Slurm's sbatch" in capsys.readouterr().err
