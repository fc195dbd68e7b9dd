"""Runs a function without gradients as a CUDA graph, captured once per input signature."""

import gc
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from refinecap.console import log_message

_MAX_GRAPHS = 12  # each has a private memory pool
_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture at a time in a process


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Any
    outputs: Any


class CudaGraphCache:
    def __init__(
        self, function: Callable[..., Any], device: torch.device, may_synchronize: bool
    ) -> None:
        self._function, self._device, self._may_synchronize = function, device, may_synchronize
        self._graphs: dict[tuple[Any, ...], _Graph | None] = {}
        # Calls share each graph's buffers, so they are serialized on the host and on the device.
        self._lock = threading.Lock()
        self._last_replay = torch.cuda.Event()

    def __call__(self, *arguments: Any) -> Any:
        leaves = tree_leaves(arguments)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        # Buffers that were allocated in inference mode could not be written outside it.
        with (
            self._lock,
            torch.cuda.device(self._device),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            graph = self._graphs.pop(key) if key in self._graphs else self._capture(arguments)
            self._graphs[key] = graph  # most recently used last
            if len(self._graphs) > _MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            if graph is None:
                return self._function(*arguments)
            self._last_replay.wait()
            for static_input, leaf in zip(tree_leaves(graph.inputs), leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static_input.copy_(leaf)
            graph.graph.replay()
            outputs = tree_map_only(Tensor, Tensor.clone, graph.outputs)
            self._last_replay.record()
            return outputs

    def _capture(self, arguments: Any) -> _Graph | None:
        inputs = tree_map_only(Tensor, Tensor.clone, arguments)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with _CAPTURE_LOCK, torch.cuda.stream(stream):
            self._function(*inputs)  # compilation and lazy allocation are illegal during capture
            stream.synchronize()
            if self._may_synchronize and self._needs_synchronization(inputs):
                log_message("An extension waits for the GPU, so decoding runs without CUDA graphs.")
                return None
            gc.collect()  # freeing an old graph during capture would invalidate the capture
            graph = torch.cuda.CUDAGraph()
            # thread_local: the feature loader's threads keep running during capture.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = self._function(*inputs)
        return _Graph(graph, inputs, outputs)

    def _needs_synchronization(self, inputs: Any) -> bool:
        """Detect `.item()` and its kin beforehand: a failed capture leaves CUDA's state invalid."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._function(*inputs)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
        return False
