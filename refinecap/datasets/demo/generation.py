"""Generate the demo dataset on a cache miss, and evict stale cache entries."""

import shutil
import time
from pathlib import Path

from filelock import FileLock

from refinecap.datasets.demo.cache import get_demo_directory
from refinecap.datasets.demo.coco_writer import write_scenes
from refinecap.params import DataParams

_RETAINED_OLD_DATASETS = 2
_MIN_EVICTION_AGE_SECONDS = 3600


def ensure_demo_dataset(data: DataParams) -> Path:
    """Return the directory of the demo dataset, in COCO layout, generating it if necessary."""
    directory = get_demo_directory(data)
    directory.parent.mkdir(parents=True, exist_ok=True)
    # Create and delete via an atomic rename, so that a killed process leaves no partial dataset.
    staging_directory = directory.with_name("partial")
    with FileLock(directory.parent.with_suffix(".lock")):
        shutil.rmtree(staging_directory, ignore_errors=True)
        if not directory.is_dir():
            write_scenes(staging_directory, data.seed, data.demo_scenes)
            staging_directory.rename(directory)
        directory.touch()
        mtimes = {cached: cached.stat().st_mtime for cached in directory.parent.glob("*/")}
        for cached in sorted(mtimes, key=mtimes.__getitem__)[: -_RETAINED_OLD_DATASETS - 1]:
            if time.time() - mtimes[cached] > _MIN_EVICTION_AGE_SECONDS:
                shutil.rmtree(cached.rename(staging_directory))
    return directory
