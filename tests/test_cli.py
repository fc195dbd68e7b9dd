import subprocess
import sys

import pytest
from click.testing import CliRunner

from refinecap.cli import main
from tests.pipeline.projects import CHECKOUT

SLOW_IMPORTS = {
    "torch",
    "numpy",
    "pandas",
    "pydantic",
    "dvc",
    "spacy",
    "h5py",
    "PIL",
    "yaml",
    "tqdm",
}


@pytest.mark.parametrize(
    "code",
    ["import refinecap", "from refinecap.cli import main; main(['--help'], standalone_mode=False)"],
)
def test_startup_defers_slow_imports(code):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules, file=sys.stderr)"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "refinecap" in modules
    assert not SLOW_IMPORTS.intersection(modules)


def test_every_command_is_registered_and_has_help():
    assert set(main.commands) == {f.stem for f in CHECKOUT.glob("refinecap/commands/[a-z]*.py")}
    for name in main.commands:
        result = CliRunner().invoke(main, [name, "--help"])
        assert result.exit_code == 0
        assert f"{name} [OPTIONS]" in result.stdout
