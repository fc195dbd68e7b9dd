"""JIT compilation of the kernels, and the disk cache of their machine code."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from filelock import FileLock
from numba.core.caching import UserWideCacheLocator
from numba.misc.appdirs import AppDirs

from refinecap.digests import hash_file, hash_json
from refinecap.text.vocabulary import END, SPECIAL_TOKENS

_config: Any = numba.config
# Share PyTorch's OpenMP thread pool; two pools would contend while spin-waiting.
_config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
# A subset of fast-math without nnan and ninf, so that NaN propagates to the loss.
FASTMATH_FLAGS = ("contract", "reassoc", "nsz", "arcp")
_COMPILE_SCRIPT = (
    "import importlib, pickle, sys;"
    "kernel = getattr(importlib.import_module(sys.argv[1]), sys.argv[2]);"
    "kernel.dispatcher.compile(pickle.load(sys.stdin.buffer))"
)


@cache
def _compute_sources_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hash_json(list(map(hash_file, sources)), END, SPECIAL_TOKENS)[:16]


class ContentHashLocator(UserWideCacheLocator):
    """Keys the cache on this package's sources; numba's locators use one file and its path.

    Editing a helper invalidates its callers, and a new clone or experiment reuses the cache.
    """

    def get_cache_path(self) -> str:
        cache_root = AppDirs("refinecap", False).user_cache_dir
        return str(Path(cache_root, "kernels", _compute_sources_digest()))


_jit = partial(numba.njit, fastmath=set(FASTMATH_FLAGS), error_model="numpy")
jit_helper: Callable[..., Any] = _jit(forceinline=True)
jit_inline: Callable[..., Any] = _jit(inline="always")


def _get_type_key(argument: Any) -> Any:
    """Identify numba's type for a contiguous array, tuple or scalar, far faster than `typeof`."""
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.ndim
    return len(argument) if isinstance(argument, tuple) else type(argument)


class Kernel:
    """A parallel kernel that is compiled in a subprocess and always loaded from the disk cache.

    Freshly compiled numba code orders its reductions differently from the cached code, so a
    machine's first run would not match later runs.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__module__, function.__name__
        self._cached_type_keys: set[tuple[Any, ...]] = set()
        self.dispatcher: Any = _jit(parallel=True, nogil=True)(function)
        previous_locators = _config.CACHE_LOCATOR_CLASSES
        _config.CACHE_LOCATOR_CLASSES = f"{__name__}.ContentHashLocator"
        try:
            with suppress(RuntimeError):  # raised if the cache directory is read-only
                self.dispatcher.enable_caching()
        finally:
            _config.CACHE_LOCATOR_CLASSES = previous_locators

    def __call__(self, *arguments: Any) -> None:
        key = tuple(map(_get_type_key, arguments))
        if key not in self._cached_type_keys:
            self._populate_cache(tuple(map(self.dispatcher.typeof_pyval, arguments)))
            self._cached_type_keys.add(key)
        self.dispatcher(*arguments)

    def _populate_cache(self, signature: tuple[Any, ...]) -> None:
        cache_directory = self.dispatcher.stats.cache_path
        if cache_directory is None:
            return
        # numba's cache index is not safe for concurrent writers.
        with FileLock(Path(cache_directory, f"{'.'.join(self._name)}.lock")):
            try:
                overload = self.dispatcher._cache.load_overload(
                    signature, self.dispatcher.targetctx
                )
            except EOFError, pickle.UnpicklingError:  # truncated, as by a full disk
                overload = None
                prefix = f"{self._name[0].rpartition('.')[2]}.{self._name[1]}-"
                for path in Path(cache_directory).glob(f"{prefix}*.nb?"):
                    path.unlink()
            if overload is None:
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
                command = [sys.executable, "-c", _COMPILE_SCRIPT, *self._name]
                subprocess.run(command, input=pickle.dumps(signature), env=environment, check=True)


jit_kernel = Kernel
