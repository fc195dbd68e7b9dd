"""Run named experiments through DVC's queue, resumably, using only DVC's command line."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from refinecap.console import log_message, track_progress
from refinecap.errors import UserError
from refinecap.project.dvc_cli import DVC_COMMAND, capture_dvc_output, run_dvc

_POLL_SECONDS = 2
# `dvc queue status` takes seconds, so it runs less often. Also the workers' startup timeout.
_STATUS_POLL_SECONDS = 60
_STATUS_ATTEMPT_COUNT = 3
_LOG_LINE_COUNT = 15

_STATUS_ROW = re.compile(r"^([0-9a-f]{7}) +(\S+) .* (Queued|Running|Failed|Success) *$", re.M)

# `dvc queue kill` is the only command that marks an orphaned task as failed, but it first signals
# the task's recorded PID, which may have been reused. This audit hook aborts the signal with the
# error that an exited process would give.
_DVC_WITHOUT_SIGNALS = (
    sys.executable,
    "-c",
    """
import runpy, sys

def block_signals(event, arguments):
    if event in ("os.kill", "os.killpg") and arguments[1] != 0:
        raise ProcessLookupError

sys.addaudithook(block_signals)
runpy.run_module("dvc", run_name="__main__")
""",
)


@dataclass(frozen=True)
class _Task:
    """A row of `dvc queue status`. Each attempt at an experiment is a separate task."""

    experiment_name: str
    status: str

    @property
    def is_active(self) -> bool:
        return self.status in ("Queued", "Running")


def list_successful_experiments(root: Path) -> set[str]:
    """Return experiment names under any commit. DVC creates the git ref only on success."""
    command = ["git", "for-each-ref", "--format=%(refname:lstrip=-1)", "refs/exps/??/*/*"]
    return set(subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.split())


def run_experiments(root: Path, experiments: Mapping[str, Sequence[str]], job_count: int) -> None:
    """Run each experiment that has not succeeded; `experiments` maps names to KEY=VALUE lists."""
    successful_names = list_successful_experiments(root)
    pending_names = [name for name in experiments if name not in successful_names]
    successful_count = len(experiments) - len(pending_names)
    log_message(f"{successful_count} of {len(experiments)} experiments are already finished.")
    if not pending_names:
        return

    tasks = _list_tasks(root)
    _fail_orphaned_tasks(root, tasks)
    tasks |= _list_tasks(root)  # a single listing omits a task that starts while it is read
    previous_task_ids = {task_id for task_id, task in tasks.items() if not task.is_active}
    skipped_names = {task.experiment_name for task in tasks.values() if task.is_active}
    skipped_names |= list_successful_experiments(root)
    for name in pending_names:
        if name not in skipped_names:
            overrides = (f"--set-param={override}" for override in experiments[name])
            capture_dvc_output(root, "exp", "run", "--queue", f"--name={name}", *overrides)
    log_message(
        "They run in the background: `dvc queue logs --follow NAME` shows one, and "
        f"`dvc queue stop --kill` stops them.\n  {' '.join(pending_names)}"
    )

    # Not `dvc exp run --run-all`, which blocks indefinitely if a worker is killed.
    thread_count = compute_threads_per_job(job_count)
    run_dvc(root, "queue", "start", f"--jobs={job_count}", thread_count=thread_count)
    task_ids = _wait_for_experiments(root, pending_names, previous_task_ids)

    successful_names = list_successful_experiments(root)
    if failed_names := [name for name in pending_names if name not in successful_names]:
        logs = "\n".join(_format_log_tail(root, name, task_ids.get(name)) for name in failed_names)
        raise UserError(
            f"{len(failed_names)} of {len(experiments)} experiments failed. The others are kept, "
            f"so correct the cause and run this command again.\n{logs}"
        )


def compute_threads_per_job(job_count: int) -> int | None:
    """Return None for a single job, which keeps the thread count that `dvc repro` would use."""
    if job_count == 1:
        return None
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    core_count = min(psutil.cpu_count(logical=False) or 1, cpu_count or 1)
    return max((int(requested_count) if requested_count.isdigit() else core_count) // job_count, 1)


def _wait_for_experiments(
    root: Path, names: Collection[str], previous_task_ids: Collection[str]
) -> dict[str, str]:
    """Wait until each experiment has ended or no worker is left. Return task ids by name.

    Workers exit when the queue is empty, so the wait also ends if one of several was killed.
    """
    tasks: dict[str, _Task] = {}
    status_deadline = time.monotonic() + _STATUS_POLL_SECONDS
    had_workers = is_stopped = False
    with track_progress(None, "study", "experiments", len(names)) as progress_bar:
        while True:
            ended_names = {task.experiment_name for task in tasks.values() if not task.is_active}
            remaining_names = set(names) - ended_names - list_successful_experiments(root)
            if increment := len(names) - len(remaining_names) - progress_bar.n:
                progress_bar.update(increment)
            if is_stopped or not remaining_names:
                break
            time.sleep(_POLL_SECONDS)
            has_workers = bool(find_workers(root))
            if time.monotonic() > status_deadline or (had_workers and not has_workers):
                tasks = _list_tasks(root, excluded_ids=previous_task_ids)
                is_stopped = not has_workers
                status_deadline = time.monotonic() + _STATUS_POLL_SECONDS
            had_workers = has_workers
    if is_stopped:
        _fail_orphaned_tasks(root, tasks)
        queued_names = {task.experiment_name for task in tasks.values() if task.status == "Queued"}
        if queued_names & remaining_names:
            raise UserError("DVC's queue was stopped. Run this command again to resume.")
    return {task.experiment_name: task_id for task_id, task in tasks.items()}


def find_workers(root: Path) -> list[psutil.Process]:
    """Return the `queue-worker` processes of the repository at `root`.

    Scans processes because DVC's ping (1 s timeout) gives false negatives under load.
    """
    working_directory = str(root.resolve())
    return [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if "queue-worker" in (process.info["cmdline"] or ())
        and process.info["cwd"] == working_directory
    ]


def _capture_output(root: Path, *command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")


def _list_tasks(root: Path, excluded_ids: Collection[str] = ()) -> dict[str, _Task]:
    # Retried because the command fails if a worker moves a message while it is being read.
    for _ in range(_STATUS_ATTEMPT_COUNT):
        result = _capture_output(root, *DVC_COMMAND, "queue", "status")
        if not result.returncode:
            return {
                task_id: _Task(name, status)
                for task_id, name, status in _STATUS_ROW.findall(result.stdout)
                if task_id not in excluded_ids
            }
    raise UserError(
        f"`dvc queue status` failed: {result.stderr.strip()}\nIf git has pruned an old task's "
        "commit, run `dvc queue remove --success --failed`; it keeps the experiments."
    )


def _fail_orphaned_tasks(root: Path, tasks: Mapping[str, _Task]) -> None:
    """Mark tasks whose worker was killed as failed; DVC lists them as running indefinitely."""
    running_ids = [task_id for task_id, task in tasks.items() if task.status == "Running"]
    if not running_ids:
        return
    executors = _read_executors(root)
    has_workers = bool(find_workers(root))
    for task_id in running_ids:
        executor = executors.get(task_id)
        if has_workers and (executor is None or psutil.pid_exists(executor["pid"])):
            continue
        # DVC refuses if the task has ended meanwhile, or a worker is still collecting its result.
        result = _capture_output(root, *_DVC_WITHOUT_SIGNALS, "queue", "kill", task_id)
        if executor and not result.returncode:
            shutil.rmtree(executor["root"], ignore_errors=True)


def _read_executors(root: Path) -> dict[str, dict[str, Any]]:
    """Return each running task's `pid` and temporary directory (`root`), by task id.

    Empty if `dvc exp show` fails, as it does while a task's directory is being set up.
    """
    options = ("--json", "--all-commits", "--hide-queued", "--hide-failed")
    result = _capture_output(root, *DVC_COMMAND, "exp", "show", *options)
    if result.returncode:
        return {}
    return {
        executor["task_id"][:7]: executor
        for commit in json.loads(result.stdout)
        for experiment in commit.get("experiments") or ()
        if (executor := (experiment.get("executor") or {}).get("local"))
        and executor["task_id"]
        and executor["root"]
    }


def _format_log_tail(root: Path, name: str, task_id: str | None) -> str:
    if task_id is None:
        return f"\n{name} is no longer in DVC's queue."
    # Latin-1 in both directions passes bytes through, so invalid UTF-8 cannot fail the command.
    result = subprocess.run(
        [*DVC_COMMAND, "queue", "logs", "--encoding=latin-1", task_id],
        cwd=root,
        env=os.environ | {"PYTHONIOENCODING": "latin-1"},
        capture_output=True,
    )
    log = result.stdout.decode(errors="replace")
    if result.returncode:  # the task did not start; DVC's error lists the workers' log files
        log = _capture_output(root, *DVC_COMMAND, "queue", "logs", task_id).stderr
    lines = log.strip().splitlines()[-_LOG_LINE_COUNT:]
    return "\n  ".join([f"\n{name}, from `dvc queue logs {task_id}`:", *lines])
