"""The device, precision and distributed process group of a stage."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from refinecap.console import log_message
from refinecap.errors import UserError
from refinecap.params import RuntimeParams
from refinecap.scratch import lock_scratch_directory

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    """The matmul dtype: bfloat16 if the device supports it natively, otherwise float32."""
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """True on rank 0, the only process that writes outputs."""
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        # Cached weight casts would become stale when a CUDA graph updates the weights.
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. Also acts as a barrier."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    @contextmanager
    def lock_scratch_directory(self, stage: str, name: str) -> Iterator[Path]:
        """Yield one scratch directory shared by all ranks. Rank 0 locks and removes it."""
        with (
            lock_scratch_directory(stage, name)
            if self.is_main_process
            else nullcontext(Path()) as directory
        ):
            yield self.all_gather(directory)[0]
            self.all_gather(None)


def select_hardware(runtime: RuntimeParams) -> Hardware:
    """Select this process's device and dtype, without joining a process group."""
    device = _select_device(runtime)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    use_bfloat16 = has_native_bfloat16 and runtime.precision == "auto"
    return Hardware(device, torch.bfloat16 if use_bfloat16 else torch.float32)


@contextmanager
def init_process_group(runtime: RuntimeParams) -> Iterator[Hardware]:
    """Join the process group, first re-executing under torchrun if `runtime.gpus` exceeds 1."""
    if "RANK" not in os.environ and runtime.gpus > 1:
        _restart_under_torchrun(runtime)
    local = select_hardware(runtime)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield local
        return
    backend = "nccl" if local.device.type == "cuda" else "gloo"
    # The timeout is long because extraction shards can finish hours apart.
    dist.init_process_group(backend, timeout=timedelta(hours=6))
    yield Hardware(local.device, local.dtype, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()


def _select_device(runtime: RuntimeParams) -> torch.device:
    if runtime.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    if runtime.device == "cuda":
        raise UserError("runtime.device is cuda, but PyTorch finds no GPU. Set it to auto or cpu.")
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_nvidia_gpu():
        log_message(
            f"WARNING: this machine has a GPU that PyTorch {torch.__version__} cannot use, so "
            "this runs on the CPU, far slower. Update the NVIDIA driver, or install a PyTorch "
            "build for the CUDA version that `nvidia-smi` shows."
        )
    return torch.device("cpu")


def _has_nvidia_gpu() -> bool:
    executable = shutil.which("nvidia-smi")
    return bool(
        executable
        and subprocess.run([executable, "-L"], capture_output=True).stdout.startswith(b"GPU")
    )


def _restart_under_torchrun(runtime: RuntimeParams) -> None:
    if runtime.device != "cpu" and torch.cuda.device_count() < runtime.gpus:
        raise UserError(
            f"runtime.gpus is {runtime.gpus}, but PyTorch finds {torch.cuda.device_count()}. "
            "Lower it in params.yaml."
        )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    stage_arguments = sys.orig_argv[1:]  # -m stages.NAME ...
    process_count_option = f"--nproc-per-node={runtime.gpus}"
    os.execv(sys.executable, [sys.executable, *torchrun, process_count_option, *stage_arguments])


def disable_malloc_trim() -> None:
    """Stop glibc from unmapping freed tensors, whose pages the next step would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
