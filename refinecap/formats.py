"""Versioned file formats: JSON, and safetensors with a JSON header. Loading executes no code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from refinecap.errors import UserError
from refinecap.files import replace_atomically, write_text

Array = NDArray[Any]
Header = dict[str, Any]


def format_rerun_hint(stage: str) -> str:
    """Return the sentence that explains how to regenerate a corrupt output of `stage`."""
    return f"Run `refinecap rerun {stage}` to regenerate it."


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    recovery_hint: str | Callable[[Path], str]
    """The sentence that explains how to regenerate a file, or a function of the file's path."""

    def build_header(self, content: Mapping[str, Any]) -> Header:
        return {"format": f"refinecap-{self.name}", "version": self.version, **content}

    def validate_header(self, path: Path, header: Any) -> Header:
        if not isinstance(header, dict) or header.get("format") != f"refinecap-{self.name}":
            raise self.build_corruption_error(
                path, f"another kind of file (expected format 'refinecap-{self.name}')"
            )
        version = header.get("version")
        if not isinstance(version, int):
            raise self.build_corruption_error(path, f"invalid format version {version!r}")
        if version > self.version:
            raise UserError(
                f"{path} has {self.name} format version {version}, and this RefineCap reads up "
                f"to version {self.version}. Upgrade RefineCap."
            )
        return header

    def build_corruption_error(self, path: Path, cause: object) -> UserError:
        hint = self.recovery_hint(path) if callable(self.recovery_hint) else self.recovery_hint
        return UserError(f"Cannot read {path} as a {self.name} file: {cause}. {hint}")

    def write_json(self, path: Path, content: Mapping[str, Any]) -> None:
        write_text(path, json.dumps(self.build_header(content), ensure_ascii=False) + "\n")

    def read_json(self, path: Path) -> Header:
        try:
            return self.validate_header(path, json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise self.build_corruption_error(path, error) from error

    def write_arrays(
        self, path: Path, arrays: Mapping[str, Array], content: Mapping[str, Any]
    ) -> None:
        contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        header = self.build_header({**content, "checksum": _compute_checksum(contiguous_arrays)})
        header["header_checksum"] = _compute_header_checksum(header, contiguous_arrays)
        # Use one key: safetensors writes multiple keys in random order, changing the file hash.
        metadata = {"refinecap": json.dumps(header)}
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(contiguous_arrays, metadata))

    def read_arrays(self, path: Path) -> tuple[dict[str, Array], Header]:
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                metadata = file.metadata() or {}
                header = self.validate_header(path, json.loads(metadata.get("refinecap", "null")))
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise self.build_corruption_error(path, error) from error
        expected, actual = header.get("checksum"), _compute_checksum(arrays)
        if expected != actual:
            raise self.build_corruption_error(
                path, f"checksum mismatch: expected {expected}, computed {actual}"
            )
        # The key is optional: the first release did not write it.
        expected = header.pop("header_checksum", None)
        if expected is not None and expected != _compute_header_checksum(header, arrays):
            raise self.build_corruption_error(path, "checksum mismatch in its header")
        return arrays, header


def _compute_header_checksum(header: Header, arrays: Mapping[str, Array]) -> str:
    """Hash what `_compute_checksum` omits: `header`, and each array's dtype and shape."""
    layout = [(name, arrays[name].dtype.str, arrays[name].shape) for name in sorted(arrays)]
    return hashlib.sha256(json.dumps([header, layout]).encode()).hexdigest()


def _compute_checksum(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
