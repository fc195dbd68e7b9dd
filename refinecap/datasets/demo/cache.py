"""Image size and cache directory of the demo dataset.

The extract and report stages depend on this module, so it must not import the rendering code.
"""

from pathlib import Path

from refinecap.digests import hash_file, hash_json
from refinecap.files import resolve_project_path
from refinecap.params import DataParams

SCENE_SIZE = (144, 112)
"""Width and height in pixels. The size is uncommon, so the demo detector can reject other input."""


def get_demo_directory(data: DataParams) -> Path:
    """Return the cache directory, keyed by the parameters and by this package's source code."""
    source_digests = [hash_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    cache_key = hash_json(data.seed, data.demo_scenes, SCENE_SIZE, source_digests)[:16]
    return resolve_project_path(".scratch") / "demo" / cache_key
