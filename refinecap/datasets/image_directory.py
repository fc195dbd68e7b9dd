"""Locate the image directory. Separate from the readers, which extract must not depend on."""

from pathlib import Path

from refinecap.datasets.demo.cache import get_demo_directory
from refinecap.files import resolve_project_path
from refinecap.params import DataParams

_ANNOTATION_DIRECTORY_NAMES = ("annotations", "flickr8k_text")
"""Caption directories of COCO, VizWiz and Flickr8k. The images are under their parent."""


def get_image_directory(data: DataParams) -> Path:
    """Return the base directory of the manifest's relative paths."""
    if data.root is None:
        return get_demo_directory(data)
    if data.images:
        return resolve_project_path(data.images)
    root = resolve_project_path(data.root)
    directory = root.parent if root.is_file() else root
    return directory.parent if directory.name.lower() in _ANNOTATION_DIRECTORY_NAMES else directory
