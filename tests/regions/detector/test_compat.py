"""`patch_imports` must remove its stubs on exit, and must not replace existing objects."""

import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

pytest.importorskip("detectron2")

from refinecap.regions.detector import compat

# Compares with the initial state, because an installed build may provide any of these names.
IMPORT_SCRIPT = """
import sys

import torch

original_script = getattr(torch.jit, "script", None)

from refinecap.regions.detector import compat

assert "detectron2.modeling" in sys.modules
for name in compat._STUB_ATTRIBUTES:
    # Only the import system sets __spec__, so a stub has none.
    assert name not in sys.modules or sys.modules[name].__spec__, f"{name} is still stubbed"
assert getattr(torch.jit, "script", None) is original_script, "torch.jit.script is still stubbed"
"""


def test_import_leaves_no_stubs():
    # A subprocess is required: this process has already imported `compat`.
    result = subprocess.run(
        [sys.executable, "-c", IMPORT_SCRIPT],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_patch_imports_preserves_imported_extension(monkeypatch):
    extension = ModuleType("detectron2._C")
    monkeypatch.setitem(sys.modules, "detectron2._C", extension)
    with compat.patch_imports():
        assert sys.modules["detectron2._C"] is extension
    assert sys.modules["detectron2._C"] is extension


def test_patch_imports_does_not_shadow_importable_extension(monkeypatch, tmp_path):
    (tmp_path / "_C.py").touch()
    monkeypatch.setattr("detectron2.__path__", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "detectron2._C", raising=False)
    with compat.patch_imports():
        assert "detectron2._C" not in sys.modules


def test_patch_imports_preserves_existing_jit_script(monkeypatch):
    existing_script = object()
    monkeypatch.setattr(torch.jit, "script", existing_script, raising=False)
    with compat.patch_imports():
        assert torch.jit.script is existing_script
    assert torch.jit.script is existing_script
