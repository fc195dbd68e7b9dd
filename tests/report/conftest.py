import pytest

from tests.report.synthetic_run import generate_demo_scenes


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """40 demo scenes (4 in the test split), with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    return generate_demo_scenes(40)
