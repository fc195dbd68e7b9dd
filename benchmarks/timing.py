"""Times each implementation in a subprocess, to isolate its peak memory and start-up time."""

import atexit
import gc
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.workload import Workload
from refinecap.hardware import disable_malloc_trim


@dataclass(frozen=True)
class Implementation:
    name: str
    job_factory: str
    """As "module.function". Imported in the subprocess, since a baseline may not be installed."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    """The time per unit of work in each timed run."""
    start_up_seconds: float
    """The time for the implementation's imports and setup."""
    compile_seconds: float
    """The warm-up runs' excess time over the median timed run."""
    peak_memory_mb: float
    caption_tokens: float | None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def time_in_subprocess(
    implementation: Implementation, workload: Workload, run_count: int
) -> Timing:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_time_implementation, implementation, workload, run_count).result()


def _time_implementation(
    implementation: Implementation, workload: Workload, run_count: int
) -> Timing:
    os.environ["RANK"] = "1"  # only rank 0 shows progress
    os.environ["DVC_ROOT"] = str(workload.directory)  # for scratch files
    disable_malloc_trim()  # applies to the baselines too
    on_gpu = workload.hardware.device.type == "cuda"
    start_time = time.perf_counter()
    module, name = implementation.job_factory.split(".")
    build_job = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    job = build_job(workload, **implementation.options)
    start_up_seconds, seconds = time.perf_counter() - start_time, []
    gc.freeze()  # otherwise each full GC traverses PyTorch, which scoring never imports
    atexit.register(gc.unfreeze)  # otherwise Triton reports its frozen objects as leaks
    warmup_count = 2  # the second call records CUDA graphs and stabilizes the heap
    for _ in range(warmup_count + run_count):
        start_time = time.perf_counter()
        mean_length = job.run_iteration()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start_time)
    timed_seconds = seconds[warmup_count:]
    compile_seconds = max(
        0, sum(seconds[:warmup_count]) - warmup_count * statistics.median(timed_seconds)
    )
    peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else _get_peak_rss_bytes()
    return Timing(
        [duration / job.unit_count for duration in timed_seconds],
        start_up_seconds,
        compile_seconds,
        peak_bytes / 1e6,
        mean_length,
    )


def _get_peak_rss_bytes() -> int:
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else max_rss * 1024
