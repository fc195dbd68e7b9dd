"""Readers for HDF5 and .npz feature files. Entries are indexed first and read on demand."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from refinecap.errors import UserError
from refinecap.regions.store import Regions

READ_ERRORS = (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, slots=True)
class FeatureEntry:
    name: str
    """The image's key in the feature file."""
    layout: str
    location: str
    read_regions: Callable[[], Regions]
    """Returns the stored count, order and dtype. Raises one of `READ_ERRORS` on corrupt data."""


def iterate_hdf5_entries(path: Path) -> Iterator[FeatureEntry]:
    """Meshed-Memory layout: <id>_features, and optionally <id>_boxes and <id>_cls_prob."""
    try:
        file = h5py.File(path, "r", locking=False)  # closed when no entry references it
        names = [key.removesuffix("_features") for key in file if key.endswith("_features")]
    except (*READ_ERRORS, RuntimeError) as error:
        raise UserError(f"Cannot read {path} as HDF5: {error}. Download it again.") from error
    if not names:
        raise UserError(f"{path} has no dataset named <id>_features. See docs/regions.md.")
    for name in names:
        location = f"{path}, {name}_features"
        yield FeatureEntry(name, "meshed-memory", location, partial(_read_hdf5_regions, file, name))


def _read_hdf5_regions(file: h5py.File, name: str) -> Regions:
    features = file[f"{name}_features"][()]
    has_boxes = f"{name}_boxes" in file
    boxes = file[f"{name}_boxes"][()] if has_boxes else np.zeros((len(features), 4))
    if f"{name}_cls_prob" not in file:
        return Regions(features, boxes)
    scores = file[f"{name}_cls_prob"][:, 1:]  # in Caffe, class 0 is the background
    return Regions(features, boxes, scores.max(1), scores.argmax(1))


def create_npz_entry(path: Path) -> FeatureEntry:
    """ImageCaptioning.pytorch layout: <name>_att/<id>.npz, and optionally <name>_box/<id>.npy."""
    return FeatureEntry(path.stem, "npz", str(path), partial(_read_npz_regions, path))


def _read_npz_regions(path: Path) -> Regions:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        key = next((key for key in ("feat", "z") if key in arrays), None)
        if key is None:
            raise ValueError("it has no array named feat or z")
        features = arrays[key]
    box_directory = path.parent.with_name(path.parent.name.removesuffix("_att") + "_box")
    if not path.parent.name.endswith("_att") or not box_directory.is_dir():
        return Regions(features, np.zeros((len(features), 4)))
    with (box_directory / f"{path.stem}.npy").open("rb") as file:
        return Regions(features, np.lib.format.read_array(file, allow_pickle=False))
