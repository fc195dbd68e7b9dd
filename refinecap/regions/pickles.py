"""Read pickled arrays and pre-1.6 PyTorch checkpoints without executing code from the file.

`torch.load(weights_only=True)` accepts neither format.
"""

import codecs
import io
import pickle
from collections import OrderedDict
from typing import Any, BinaryIO, Self

import numpy as np
import torch
from torch import Tensor

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
}
_METADATA_GLOBALS = {
    "builtins.bytearray",
    "builtins.complex",
    "builtins.frozenset",
    "builtins.set",
    "numpy.core.multiarray.scalar",
    "numpy.ndarray",
    "torch.Size",
    "torch.Tensor",
    "torch.device",
    "torch.nn.parameter.Parameter",
    *(f"torch.{name}" for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}
"""Globals that no weight's value depends on. Each is replaced by a function that returns None."""


def load_pickle(file: BinaryIO) -> Any:
    return _ArrayUnpickler(file, encoding="latin1").load()


def load_legacy_checkpoint(file: BinaryIO) -> Any:
    """Read five pickles (magic number, version, platform, content, storage keys), then storages."""
    if load_pickle(file) != _LEGACY_MAGIC_NUMBER:
        raise pickle.UnpicklingError("it does not start with PyTorch's magic number")
    _version, _platform = load_pickle(file), load_pickle(file)
    unpickler = _CheckpointUnpickler(file)
    content = unpickler.load()
    keys = load_pickle(file)
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("its storage keys do not match its tensors")
    for key in keys:
        storage = unpickler.storages[key]
        size_field, data = file.read(8), file.read(storage.nbytes)
        if size_field != len(storage).to_bytes(8, "little") or len(data) != storage.nbytes:
            raise pickle.UnpicklingError(f"storage {key} is truncated")
        storage.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return content


class _PickledDtype:
    """A numeric dtype. A real `np.dtype` would take its internal flags from the file."""

    def __init__(self, code: str) -> None:
        if not isinstance(code, str) or np.dtype(code).kind not in "biuf":
            raise pickle.UnpicklingError(f"it contains an array of non-numeric dtype {code}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray:
    """Replaces `np.ndarray` during unpickling, so that `array` is built only by `np.frombuffer`."""

    array: np.ndarray[Any, Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_version, shape, dtype, is_fortran_order, data = state
        self.set_buffer(data, dtype, shape, "F" if is_fortran_order else "C")

    def set_buffer(
        self, data: Any, dtype: Any, shape: Any, order: Any, axis_order: Any = None
    ) -> Self:
        """The parameters are those of NumPy's `_frombuffer`."""
        if not isinstance(dtype, _PickledDtype):
            raise pickle.UnpicklingError("it contains an array without a dtype")
        data = data.encode("latin1") if isinstance(data, str) else data  # a Python 2 pickle
        flat_array = np.frombuffer(data, dtype.dtype)
        if axis_order is None:
            self.array = flat_array.reshape(shape, order=order)
        else:
            self.array = flat_array.reshape(shape).transpose(axis_order)
        return self


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core")
        key = key.replace("__builtin__", "builtins")
        if key in _METADATA_GLOBALS:
            return lambda *_: None

        def rebuild_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
            return torch.as_strided(storage, shape, strides, offset)

        allowed_globals: dict[str, Any] = {
            "numpy.dtype": lambda code, *_: _PickledDtype(code),
            "numpy.core.multiarray._reconstruct": lambda *_: PickledArray(),
            "numpy.core.numeric._frombuffer": lambda *fields: PickledArray().set_buffer(*fields),
            "collections.OrderedDict": OrderedDict,
            "collections.Counter": lambda *_: {},  # a scheduler's milestones
            "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
            "builtins.bytes": lambda: b"",
            "torch._utils._rebuild_tensor": rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, fields, _state: rebuild(
                *fields
            ),
            "torch.storage._load_from_bytes": lambda data: load_legacy_checkpoint(io.BytesIO(data)),
            **_STORAGE_DTYPES,
        }
        if key not in allowed_globals:
            raise pickle.UnpicklingError(f"it would execute {module}.{name}")
        return allowed_globals[key]


class _CheckpointUnpickler(_ArrayUnpickler):
    """Tensors are views of flat `storages`, which the caller fills after `load`."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}

    def persistent_load(self, persistent_id: Any) -> Tensor:
        _kind, dtype, key, _device, element_count, view = persistent_id
        if key not in self.storages:
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        if view is not None:
            raise pickle.UnpicklingError("it has storage views, which predate PyTorch 0.4")
        return self.storages[key]
