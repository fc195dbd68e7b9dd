"""Run every command that a message prints in backticks, or say why it cannot run offline."""

import ast
import os
import re
import shlex
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

from refinecap.datasets.manifest import read_captions
from refinecap.errors import UserError
from refinecap.model.storage import Model
from refinecap.project.template_files import RECORD_NAME
from refinecap.regions.store import FeatureStore
from stages import paths
from tests.pipeline.projects import CHECKOUT, TINY_PARAMS, create_first_release_project
from tests.pipeline.test_queue import QUEUE_COMMANDS

# In a command, `{}` is an f-string field.
INSTALL_COMMANDS = {
    "apt install default-jre",
    "conda install -c conda-forge openjdk=11",
    "pip install pycocoevalcap",
    "python -m pycocoevalcap.spice.get_stanford_models",
    "python -m refinecap.project.conda_packages",
    "python -m spacy download de_core_news_sm",
    "python -m spacy download {}",
}
"""These need the network, and modify the environment."""
EXPECTED_OUTPUTS = {
    "dvc exp list -A": "",
    "java -version": "version",
    "refinecap caption": "--extractor",
    "refinecap check DATA": "40 images",
    "refinecap check DATA --json": '"images"',
    "refinecap check DATA --params params.yaml": "40 images",
    "refinecap init DIRECTORY": "The project is ready",
}
"""Commands that need no particular state."""
SCENARIO_COMMANDS = {
    "dvc gc --workspace",
    "dvc pull",
    "dvc repro",
    "git diff HEAD",
    f"git restore {RECORD_NAME}",
    "refinecap rerun {}",
    "refinecap upgrade",
}
"""Each has a test below that creates the state in which it is printed."""
COMMAND_PATTERN = re.compile(r"`((?:\./)?[a-z][\w.-]* [^`]+)`")


def list_string_literals(node):
    """Yield the strings under `node`, except docstrings."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
        node = ast.Tuple([p for p in node.values if not isinstance(p, ast.Constant)])
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from list_string_literals(child)


def test_every_printed_command_is_covered():
    files = [*CHECKOUT.glob("refinecap/**/*.py"), *CHECKOUT.glob("stages/*.py")]
    printed_commands = {
        command
        for file in files
        for text in list_string_literals(ast.parse(file.read_bytes()))
        for command in COMMAND_PATTERN.findall(text)
    }
    covered_commands = {*INSTALL_COMMANDS, *EXPECTED_OUTPUTS, *SCENARIO_COMMANDS, *QUEUE_COMMANDS}
    assert printed_commands == covered_commands


@pytest.fixture
def project(completed_project, tmp_path):
    return completed_project.copy_workspace(tmp_path / "project")


def run_printed_command(project, message):
    """Run the last command in `message`."""
    return project.run_command(*shlex.split(COMMAND_PATTERN.findall(message)[-1]))


@pytest.mark.parametrize(("command", "expected"), EXPECTED_OUTPUTS.items())
def test_stateless_command_succeeds(
    completed_project, installation_root, tmp_path, command, expected
):
    placeholders = {"DATA": installation_root / "scenes", "DIRECTORY": tmp_path / "new"}
    arguments = [placeholders.get(word, word) for word in command.split()]
    if command == "refinecap caption":  # messages name it without its arguments
        arguments.append("--help")
    result = completed_project.run_command(*arguments)
    assert expected in result.stdout + result.stderr


def corrupt_output(project, path, offset=-1):
    """Flip bits in an output and in its cache object, as damage to a hard link does."""
    file = project.root / path
    content = bytearray(file.read_bytes())
    cached_files = project.root.glob(".dvc/cache/files/md5/*/*")
    [cache_object] = (other for other in cached_files if other.read_bytes() == content)
    content[offset] ^= 0xFF
    cache_object.unlink()
    cache_object.write_bytes(content)
    cache_object.chmod(0o444)  # DVC does not verify a read-only object
    file.unlink()
    os.link(cache_object, file)


def find_feature_offset(path):
    with h5py.File(path) as file:
        first_row = file["features"][0].tobytes()
    return path.read_bytes().index(first_row)


def read_first_feature_row(path):
    with h5py.File(path) as file:
        out = np.empty_like(file["features"][:1])
    FeatureStore(path).read_batch(np.array([0]), out)


@pytest.mark.parametrize(
    ("stage", "path", "read_file"),
    [
        ("prepare", paths.REFERENCES, read_captions),
        ("extract", paths.FEATURES, read_first_feature_row),
        ("scst", paths.get_model_path("scst"), Model.load),
    ],
)
def test_printed_remedy_restores_corrupt_output(project, stage, path, read_file):
    expected_digests = project.hash_outputs()
    offset = find_feature_offset(project.root / path) if stage == "extract" else -1
    corrupt_output(project, path, offset)
    with pytest.raises(UserError) as error:
        read_file(project.root / path)
    result = run_printed_command(project, str(error.value))
    assert re.findall(r"Running stage '(\w+)'", result.stderr) == [stage]
    assert project.hash_outputs() == expected_digests


def test_remedy_printed_by_stage_restores_file_in_output_directory(project):
    expected_digests = project.hash_outputs()
    corrupt_output(project, paths.get_predictions_path("xe", "val"))
    result = project.run_command("dvc", "repro", "--force", "-s", "score", expect_failure=True)
    run_printed_command(project, result.stderr)
    assert set(project.run_stages("repro")) <= {"prepare", "score"}
    assert project.hash_outputs() == expected_digests


def test_dvc_repro_restores_missing_model(project):
    path = project.root / paths.get_model_path("scst")
    path.unlink()
    with pytest.raises(UserError) as error:
        Model.load(path)
    run_printed_command(project, str(error.value))
    Model.load(path)


def test_dvc_gc_keeps_current_outputs_and_dvc_pull_restores_them(project, tmp_path):
    expected_digests = project.hash_outputs()
    unused_object = project.root / ".dvc/cache/files/md5/00" / ("0" * 30)
    unused_object.parent.mkdir(exist_ok=True)
    unused_object.write_text("the output of another run")
    project.run_command("dvc", "gc", "--workspace", "--force")  # answers its prompt
    assert not unused_object.exists()

    project.run_command("dvc", "remote", "add", "--default", "store", tmp_path / "remote")
    project.run_command("dvc", "push")
    for name in (".dvc/cache", "data"):
        shutil.rmtree(project.root / name)
    project.run_command("dvc", "pull")
    assert project.hash_outputs() == expected_digests


def test_first_release_project_is_told_to_upgrade(completed_project, tmp_path):
    project = create_first_release_project(replace(completed_project, root=tmp_path / "old"))
    result = project.run_command("dvc", "repro", expect_failure=True)
    assert "Traceback" not in result.stderr
    assert "`git diff HEAD`" in run_printed_command(project, result.stderr).stderr
    assert "stages/prepare.py" in project.run_command("git", "diff", "HEAD").stdout

    (project.root / RECORD_NAME).write_text("{")
    run_printed_command(
        project, project.run_command("refinecap", "upgrade", expect_failure=True).stderr
    )
    project.set_params(TINY_PARAMS | {"data.demo_scenes": 20})
    assert project.run_stages("repro", "prepare") == ["prepare"]
