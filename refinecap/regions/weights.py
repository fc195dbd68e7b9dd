"""Download weights files, and read them without executing code from the file."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from refinecap.errors import UserError
from refinecap.regions.pickles import PickledArray, load_legacy_checkpoint, load_pickle

StateDict = dict[str, torch.Tensor]


def download_from_hub(
    repository: str, file_names: Sequence[str], revision: str | None = None
) -> Path:
    """Return the first of `file_names` that the repository has, from the cache if possible.

    Only a 404, current or cached, selects the next name: the choice determines the weights' hash.
    """
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for file_name in file_names:
        is_last = file_name == file_names[-1]
        try:
            cached_path = try_to_load_from_cache(repository, file_name, revision=revision)
            if isinstance(cached_path, str):
                return Path(cached_path)
            if is_last or cached_path is not _CACHED_NO_EXIST:
                return Path(hf_hub_download(repository, file_name, revision=revision))
        except Exception as error:  # the client propagates its HTTP library's exception types
            if isinstance(error, RemoteEntryNotFoundError) and not is_last:
                continue
            if isinstance(error, OSError) and error.errno:  # a system error, such as ENOSPC
                raise
            raise UserError(
                f"Cannot download {file_name} from huggingface.co/{repository}: "
                f"{_summarize_error(error)} Check the name and the network, or copy "
                "~/.cache/huggingface from a machine that has downloaded it."
            ) from error
    raise ValueError("file_names is empty")


def require_same_weights(actual_sha256: str, expected_sha256: str, weights_name: object) -> None:
    if actual_sha256 != expected_sha256:
        raise UserError(
            f"{weights_name} differs from the weights that the model was trained with: its SHA-256 "
            f"starts with {actual_sha256[:12]}, expected {expected_sha256[:12]}. Pass a copy of "
            "the original file with --extractor."
        )


def read_weights(path: Path) -> StateDict:
    """Read the state dict of a .pkl, .safetensors or PyTorch file."""
    with path.open("rb") as file:
        if file.read(512).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise UserError(f"{path} contains HTML or XML, not weights. Download the file again.")
    try:
        content = _deserialize_file(path)
    except MemoryError:
        raise
    except Exception as error:  # a corrupt pickle can raise any exception type
        raise UserError(
            f"Cannot read {path} as weights: {_summarize_error(error)} It may be truncated, or "
            "contain objects other than arrays. Download it again, or save only its state dict."
        ) from error
    for wrapper_key in ("model", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(wrapper_key), dict):
            content = content[wrapper_key]
    return {
        str(name).removeprefix("module."): torch.as_tensor(_to_writable_array(value))
        for name, value in (content.items() if isinstance(content, dict) else ())
        if isinstance(value, PickledArray | torch.Tensor)
    }


def _deserialize_file(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    with path.open("rb") as file:
        if path.suffix.lower() == ".pkl":
            return load_pickle(file)
        if file.peek().startswith(pickle.PROTO):  # PyTorch 1.6 and later write a ZIP archive
            return load_legacy_checkpoint(file)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # PyTorch's message recommends weights_only=False
        raise ValueError("it is not a tensor-only PyTorch file") from error


def _to_writable_array(value: PickledArray | torch.Tensor) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    return np.require(value.array, value.array.dtype.newbyteorder("="), requirements="W")


def _summarize_error(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
