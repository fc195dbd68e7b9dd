"""Recovery from killed queue workers, on a one-stage pipeline."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from refinecap.errors import UserError
from refinecap.project import queue
from refinecap.project.dvc_cli import run_dvc
from refinecap.project.queue import (
    find_workers,
    list_successful_experiments,
    run_experiments,
)
from tests.pipeline.projects import CHECKOUT, Project

DVC_YAML = """\
stages:
  train: {cmd: python train.py, params: [seed], outs: [model]}
"""
# Blocks while the file `block-<experiment name>` exists. The log of `first` is not valid UTF-8.
TRAIN_SCRIPT = """\
import os, pathlib, time

directory, name = pathlib.Path(os.environ["DVC_ROOT"]).parent, os.environ["DVC_EXP_NAME"]
os.write(1, "training é ".encode() + (b"\\xff\\n" if name == "first" else b"\\n"))
(directory / f"pid-{name}").write_text(f"{os.getpid()}\\n")
while (directory / f"block-{name}").exists():
    time.sleep(0.1)
pathlib.Path("model").write_text(name)
"""
EXPERIMENTS = {"first": ["seed=1"], "second": ["seed=2"]}
TIMEOUT_SECONDS = 300
# The commands that messages print; see test_remedies.py.
QUEUE_COMMANDS = (
    "dvc queue logs --follow NAME",
    "dvc queue logs {}",
    "dvc queue status",
    "dvc queue stop --kill",
    "dvc queue remove --success --failed",
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", {})
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", project.environment["DVC_SITE_CACHE_DIR"])
    monkeypatch.setattr(queue, "_POLL_SECONDS", 0.5)
    (project.root / ".dvc").mkdir(parents=True)
    for name in (".dvc/config", ".dvc/.gitignore"):
        shutil.copyfile(CHECKOUT / name, project.root / name)
    project.run_command("git", "init")
    (project.root / "dvc.yaml").write_text(DVC_YAML)
    (project.root / "params.yaml").write_text("seed: 0\n")
    (project.root / "train.py").write_text(TRAIN_SCRIPT, encoding="utf-8")
    project.commit_all_changes()
    yield project
    for path in tmp_path.glob("block-*"):
        path.unlink()
    for worker in find_workers(project.root):
        kill_process_tree(worker)


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_for_stage(project, name):
    """Return the stage process of experiment `name` and its worker."""
    pid_path = project.root.parent / f"pid-{name}"
    wait_until(lambda: pid_path.exists() and pid_path.read_text().endswith("\n"))
    stage = psutil.Process(int(pid_path.read_text()))
    [worker] = set(stage.parents()).intersection(find_workers(project.root))
    return stage, worker


def kill_process_tree(parent):
    with suppress(psutil.NoSuchProcess):
        for process in [parent, *parent.children(recursive=True)]:
            process.kill()


def list_statuses(project):
    output = project.run_command("dvc", "queue", "status").stdout
    return sorted(re.findall(r"(first|second) .* (\w+)$", output, re.M))


def test_killed_worker_is_reported_without_signals_and_rerun_succeeds(project, tmp_path):
    (tmp_path / "block-first").touch()
    experiments = {"first": EXPERIMENTS["first"]}
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_experiments, project.root, experiments, 1)
        stage, worker = wait_for_stage(project, "first")
        workspace = project.root / stage.cwd()
        worker.kill()  # the recorded PID stays in use, as it would after PID reuse
        with pytest.raises(UserError, match=r"(?s)1 of 1 experiments failed.*training é \ufffd"):
            future.result(TIMEOUT_SECONDS)
    assert stage.status() != psutil.STATUS_ZOMBIE
    assert not workspace.exists()
    assert list_statuses(project) == [("first", "Failed")]

    (tmp_path / "block-first").unlink()
    run_experiments(project.root, experiments, 1)
    assert list_successful_experiments(project.root) == {"first"}


def test_rerun_requeues_orphaned_task_and_waits_for_running_task(project, tmp_path):
    for name, [override] in EXPERIMENTS.items():
        (tmp_path / f"block-{name}").touch()
        project.run_command("dvc", "exp", "run", "--queue", "-n", name, "-S", override)
    run_dvc(project.root, "queue", "start", "--jobs=2")
    wait_for_stage(project, "second")
    kill_process_tree(wait_for_stage(project, "first")[1])
    (tmp_path / "block-first").unlink()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_experiments, project.root, EXPERIMENTS, 2)
        try:
            wait_until(lambda: future.done() or list_successful_experiments(project.root))
            assert not future.done(), future.exception()
        finally:
            (tmp_path / "block-second").unlink()
        future.result(TIMEOUT_SECONDS)
    assert list_successful_experiments(project.root) == set(EXPERIMENTS)
    assert [name for name, _ in list_statuses(project)] == ["first", "first", "second"]

    for command in QUEUE_COMMANDS:
        run_dvc(project.root, *command.replace("NAME", "{}").format("second").split()[1:])
    assert list_successful_experiments(project.root) == set(EXPERIMENTS)
