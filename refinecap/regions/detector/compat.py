"""Import detectron2 0.6 on a Python and a PyTorch for which it has no build.

The names that the detector uses are imported here. Other submodules need `patch_imports`.
"""

import importlib.resources
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import detectron2
import torch


def _get_resource_path(package: str, resource: str) -> str:
    return str(importlib.resources.files(package) / resource)


_STUB_ATTRIBUTES: dict[str, dict[str, object]] = {
    "detectron2._C": {},  # rotated boxes and deformable convolutions: C4 models call neither
    "pkg_resources": {"resource_filename": _get_resource_path},  # removed in setuptools 82
}


@contextmanager
def patch_imports() -> Iterator[None]:
    """Stub the import-time dependencies of detectron2 that are missing, until the block exits."""
    with ExitStack() as stack:
        for name, attributes in _STUB_ATTRIBUTES.items():
            if name not in sys.modules and find_spec(name) is None:
                sys.modules[name] = ModuleType(name)
                vars(sys.modules[name]).update(attributes)
                stack.callback(sys.modules.pop, name)
        if not hasattr(torch.jit, "script"):  # only a decorator here, so eager code is equivalent
            vars(torch.jit)["script"] = lambda target: target
            stack.callback(delattr, torch.jit, "script")
        yield


with patch_imports():
    from detectron2.config import CfgNode, get_cfg
    from detectron2.model_zoo import get_checkpoint_url
    from detectron2.modeling import GeneralizedRCNN, build_model
    from detectron2.structures import ImageList
    from detectron2.utils.file_io import PathManager

ZOO_CONFIG_DIRECTORY = Path(detectron2.__file__).parent / "model_zoo" / "configs"

__all__ = [
    "ZOO_CONFIG_DIRECTORY",
    "CfgNode",
    "GeneralizedRCNN",
    "ImageList",
    "PathManager",
    "build_model",
    "get_cfg",
    "get_checkpoint_url",
    "patch_imports",
]
