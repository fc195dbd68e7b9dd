"""Run `dvc repro` and interrupt it with SIGKILL, for test_kills.py and scripts/kill_test.py."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from refinecap.project.recovery import repair_lock_files
from tests.pipeline.projects import Project


@dataclass(frozen=True)
class ReproResult:
    log: str
    was_killed: bool
    marker_times: dict[str, float]
    """The monotonic time at which each of `timed_markers` first appeared in the log."""
    repaired_files: list[str]
    """The lock files that the previous kill had left truncated."""

    @property
    def last_stage(self) -> str:
        """The name of the last stage that started."""
        return ["startup", *re.findall(r"Running stage '(\w+)'", self.log)][-1]


def run_repro(
    project: Project,
    kill_marker: str | None = None,
    delay_seconds: float = 0,
    timed_markers: Collection[str] = (),
) -> ReproResult:
    """Emulate `./run dvc repro`; kill its process group `delay_seconds` after `kill_marker`."""
    repaired_files = repair_lock_files(project.root)
    log, marker_times = b"", {}
    with subprocess.Popen(
        ["dvc", "repro"],
        cwd=project.root,
        env=project.environment,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    ) as process:
        assert process.stdout
        while chunk := process.stdout.read(2**16):
            log += chunk
            for marker in timed_markers:
                if marker.encode() in log:
                    marker_times.setdefault(marker, time.monotonic())
            if kill_marker and kill_marker.encode() in log:
                time.sleep(delay_seconds)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                kill_marker = None
    assert process.returncode in (0, -signal.SIGKILL), log.decode(errors="replace")
    return ReproResult(
        log.decode(errors="replace"), bool(process.returncode), marker_times, repaired_files
    )
