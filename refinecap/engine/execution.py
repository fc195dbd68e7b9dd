"""Execution modes: dynamic shapes on CPU; static shapes, torch.compile and CUDA graphs on GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch.utils._triton import has_triton

from refinecap.engine import operations
from refinecap.engine.cuda_graphs import CudaGraphCache
from refinecap.engine.packing import COARSE_ROUNDING, FINE_ROUNDING, PaddingMultiples
from refinecap.hardware import Hardware
from refinecap.model.operations import dispatch_state

# Compilation takes 1 to 2 minutes and saves roughly 10 ms per training step.
_MIN_STEPS_TO_COMPILE = 5000
_MIN_TRITON_CAPABILITY = (8, 0)
_MAX_RECOMPILES = 64


@dataclass(frozen=True)
class Execution:
    hardware: Hardware
    static_shapes: bool = False
    """Use fixed shapes, with no host-device synchronization between decoding steps."""
    compile_backend: str | None = None
    """The torch.compile backend, or None for eager mode."""
    optimize: bool = True
    """False runs `model/` exactly as written."""
    use_kernels: bool = True
    use_cuda_graphs: bool = True

    @classmethod
    def from_hardware(cls, hardware: Hardware, step_count: int = 0, optimize: bool = True) -> Self:
        """Select the fastest mode for a job of `step_count` training steps."""
        if not optimize:
            return cls(replace(hardware, dtype=torch.float32), optimize=False)
        if hardware.device.type == "cpu":
            return cls(hardware)
        should_compile = (
            step_count >= _MIN_STEPS_TO_COMPILE
            and torch.cuda.get_device_capability(hardware.device) >= _MIN_TRITON_CAPABILITY
            and has_triton()
        )
        return cls(hardware, True, "inductor" if should_compile else None)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run models in this mode's precision and with its operations, in this thread."""
        previous_state = dict(vars(dispatch_state))
        dispatch_state.backend = operations if self.optimize else None
        dispatch_state.kernels = self.optimize and self.use_kernels
        try:
            with self.hardware.autocast():
                yield
        finally:
            vars(dispatch_state).clear()
            vars(dispatch_state).update(previous_state)

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @property
    def rounding(self) -> PaddingMultiples:
        return COARSE_ROUNDING if self.static_shapes else FINE_ROUNDING

    def compile_function[Function: Callable[..., Any]](
        self, function: Function, training: bool = False
    ) -> Function:
        """Apply torch.compile. With `training`, forward and backward also use CUDA graphs."""
        if self.compile_backend is None:
            return function
        torch._dynamo.config.optimize_ddp = False  # its graph breaks would split the CUDA graphs
        torch._dynamo.config.recompile_limit = _MAX_RECOMPILES
        mode = "reduce-overhead" if training and self.device.type == "cuda" else None
        # Decoding has few distinct shapes, so specialize on each.
        dynamic = None if training else False
        # Not `fullgraph`: a graph break in an extension only costs speed.
        compiled = torch.compile(function, dynamic=dynamic, backend=self.compile_backend, mode=mode)
        return cast(Function, compiled)

    def wrap_cuda_graph[Function: Callable[..., Any]](
        self, function: Function, may_synchronize: bool
    ) -> Function:
        """Run a no-grad `function` as a single CUDA graph, captured once per input signature."""
        if self.device.type != "cuda" or not (self.optimize and self.use_cuda_graphs):
            return function
        return cast(Function, CudaGraphCache(function, self.device, may_synchronize))


def disable_attention_fast_path() -> None:
    """`nn.TransformerEncoder`'s inference path ignores CPU autocast, and trims the padding."""
    torch.backends.mha.set_fastpath_enabled(False)
