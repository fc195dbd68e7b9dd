"""./run, with a micromamba stub that builds a minimal environment and logs its calls."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.pipeline.projects import CHECKOUT, Project

MICROMAMBA_STUB = """#!/bin/sh
echo create | tee -a calls
mkdir -p "$4/bin" "$4/etc/conda/activate.d"
echo 'export JAVA_HOME=$CONDA_PREFIX/jvm' > "$4/etc/conda/activate.d/java.sh"
printf '#!/bin/sh\\necho "$2" >> calls\\ntest ! -e "fail-$2"\\n' > "$4/bin/python"
chmod +x "$4"/bin/*
sleep 0.2
test ! -e offline
"""
FULL_SETUP_CALLS = ["create", "pip", "refinecap.project.conda_packages"]


@pytest.fixture
def project(tmp_path):
    root, tools = tmp_path / "a checkout", tmp_path / "tools"
    for directory in (root, tools):
        directory.mkdir()
    for name in ("run", "environment.yml", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, root)
    (tools / "micromamba").write_text(MICROMAMBA_STUB)
    (tools / "micromamba").chmod(0o755)
    return Project(root, {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": "/elsewhere"})


def record_calls(project):
    """Invoke ./run once, and return the calls that the stubs logged."""
    log = project.root / "calls"
    log.write_text("")
    project.run_command("./run", "true")
    return log.read_text().split()


def test_command_runs_in_activated_environment_with_clean_stdout(project):
    script = 'echo "$JAVA_HOME|${PYTHONPATH-none}|$PYTHONNOUSERSITE|$(command -v python)"; exit 3'
    result = project.run_command("./run", "sh", "-c", script, expect_failure=True)
    prefix = project.root / ".env"
    assert (result.stdout, result.returncode) == (f"{prefix}/jvm|none|1|{prefix}/bin/python\n", 3)


def test_environment_is_rebuilt_only_after_edit_or_relocation(project, tmp_path):
    assert record_calls(project) == FULL_SETUP_CALLS
    assert record_calls(project) == []
    for name, expected in (
        ("pyproject.toml", FULL_SETUP_CALLS[1:]),
        ("environment.yml", FULL_SETUP_CALLS),
    ):
        with (project.root / name).open("a") as file:
            file.write("# edited\n")
        assert record_calls(project) == expected
    assert (
        record_calls(replace(project, root=project.root.rename(tmp_path / "moved")))
        == FULL_SETUP_CALLS
    )


def test_failed_setup_is_retried(project):
    (project.root / "offline").touch()
    assert "could not be built" in project.run_command("./run", "true", expect_failure=True).stderr
    (project.root / "offline").unlink()
    assert record_calls(project) == FULL_SETUP_CALLS


def test_failed_optional_download_does_not_block_commands(project):
    (project.root / "fail-refinecap.project.conda_packages").touch()
    assert record_calls(project) == FULL_SETUP_CALLS
    assert record_calls(project) == []


def test_concurrent_invocations_build_once(project):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: project.run_command("./run", "true"), range(2)))
    assert (project.root / "calls").read_text().split() == FULL_SETUP_CALLS


def test_existing_dotenv_file_is_preserved(project):
    (project.root / ".env").write_text("A=1")
    assert "Rename it" in project.run_command("./run", "true", expect_failure=True).stderr
    assert (project.root / ".env").read_text() == "A=1"


@pytest.mark.parametrize(
    ("name", "complete_content"),
    [
        ("dvc.lock", "      md5: 0\n      size: 12\n"),
        (".dvc/tmp/rwlock", "{}"),  # written by DVC once all locks are released
    ],
)
def test_only_truncated_lock_file_triggers_recovery(project, name, complete_content):
    record_calls(project)
    (project.root / ".dvc/tmp").mkdir(parents=True)
    (project.root / name).write_text(complete_content)
    assert record_calls(project) == []
    for length in (0, 1, min(12, len(complete_content) - 1)):
        (project.root / name).write_text(complete_content[:length])
        assert record_calls(project) == ["refinecap.project.recovery"]


def test_rwlock_truncated_after_inner_braces_triggers_recovery(project):
    record_calls(project)
    (project.root / ".dvc/tmp").mkdir(parents=True)
    (project.root / ".dvc/tmp/rwlock").write_text('{"write": {"model": {"pid": 1, "cmd": "dvc"}}')
    assert record_calls(project) == ["refinecap.project.recovery"]
