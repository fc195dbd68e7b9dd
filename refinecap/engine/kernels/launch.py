"""Calls the kernels on PyTorch's tensors. Imports numba only when one first runs."""

import importlib
import os
import sys
from typing import Any

import torch
from torch import Tensor

from refinecap.model.operations import dispatch_state

_is_forked = False


def _disable_after_fork() -> None:
    """GNU OpenMP's thread pool does not survive a fork: numba aborts, and PyTorch hangs."""
    global _is_forked
    if "refinecap.engine.kernels.compiling" in sys.modules:
        _is_forked = True
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_disable_after_fork)


def has_kernel(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or _is_forked or not getattr(dispatch_state, "kernels", False):
        return False
    return tensor.device.type == "cpu" and tensor.dtype in (torch.float32, torch.bfloat16)


def run_kernel(name: str, *arguments: Any) -> None:
    """Call kernel `name` ("module.function") on the tensors' memory with PyTorch's thread count."""
    import numba  # imported lazily so that GPU runs never load it

    module_name, function_name = name.split(".")
    module = importlib.import_module(f"refinecap.engine.kernels.{module_name}")
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    getattr(module, function_name)(*map(_to_kernel_argument, arguments))
    # numba's first call overwrites OpenMP's thread count.
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)


def _to_kernel_argument(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.detach().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
