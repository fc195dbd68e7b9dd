"""Concept-aware image captioning."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refinecap.captioning.captioner import Captioner

__all__ = ["Captioner"]

# An outdated stage script fails on its first import from a submodule, so the check must be here.
if "-m" in sys.orig_argv and any(argument.startswith("stages.") for argument in sys.orig_argv):
    from refinecap.project.template_files import exit_if_project_is_outdated

    exit_if_project_is_outdated()


def __getattr__(name: str) -> Any:
    # On first use, so that importing the package does not import PyTorch.
    if name == "Captioner":
        from refinecap.captioning.captioner import Captioner

        return Captioner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
