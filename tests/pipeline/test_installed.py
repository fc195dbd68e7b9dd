"""Tests of the pip-installed package, outside the checkout."""

import json
import os
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from refinecap.cli import main
from refinecap.datasets.manifest import read_images
from refinecap.params import load_params
from refinecap.project.template_files import TEMPLATE_PATHS
from stages import paths
from tests.pipeline.conftest import PIP_INSTALL
from tests.pipeline.projects import CHECKOUT, Project


def read_tree(directory: Path) -> dict[Path, bytes]:
    files = (f for f in directory.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
    return {file.relative_to(directory): file.read_bytes() for file in files}


def test_installed_wheel_runs_full_pipeline(installation_root, completed_project):
    assert (
        completed_project.root / ".refinecap"
    ).resolve() == installation_root / "installed" / "refinecap"
    scores = json.loads(
        (completed_project.root / paths.get_scores_path("scst", "test")).read_bytes()
    )
    metrics = ["BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L", "CIDEr-D"]
    assert list(scores) == [*metrics, "images", "references"]
    assert scores["CIDEr-D"] > 0
    assert (
        str(installation_root / "installed")
        not in (completed_project.root / "dvc.lock").read_text()
    )


def test_git_url_installs_same_files_as_wheel(installation_root, tmp_path):
    Project(tmp_path, {}).run_command(
        *PIP_INSTALL, "installed", f"git+{(installation_root / 'source').as_uri()}"
    )
    assert read_tree(tmp_path / "installed/refinecap") == read_tree(
        installation_root / "installed/refinecap"
    )


def test_wheel_includes_template_files():
    build = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    destinations = build["targets"]["wheel"]["force-include"]
    assert {name for name, path in destinations.items() if "template/" in path} == {*TEMPLATE_PATHS}


def test_upgrade_invalidates_stages_with_changed_code(
    installation_root, completed_project, tmp_path
):
    upgraded = shutil.copytree(installation_root / "installed", tmp_path / "upgraded")
    with (upgraded / "refinecap/decoding/strategies.py").open("a") as file:
        file.write("NEWER = True\n")
    project = replace(
        completed_project.copy_workspace(tmp_path / "project"),
        environment_overrides={"PYTHONPATH": str(upgraded)},
    )
    project.run_command("dvc", "repro", "prepare")
    status = json.loads(project.run_command("dvc", "status", "--json").stdout)
    assert set(status) == {"prepare", "xe", "scst", "decode"}


def test_caption_command_matches_decode_stage(installation_root, completed_project):
    decoded = json.loads(
        (completed_project.root / paths.get_captions_path("scst", "test")).read_bytes()
    )
    files = {
        image.id: image.file for image in read_images(completed_project.root / paths.IMAGES).images
    }
    image_paths = [installation_root / "scenes" / files[row["image_id"]] for row in decoded]
    result = completed_project.run_command(
        "refinecap", "caption", "--json", "--device=cpu", paths.get_model_path("scst"), *image_paths
    )
    assert [row["caption"] for row in json.loads(result.stdout)] == [r["caption"] for r in decoded]


def invoke_init(*arguments):
    return CliRunner().invoke(main, ["init", *map(str, arguments)])


def test_init_commits_demo_without_git_identity(tmp_path, monkeypatch):
    (tmp_path / "gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    project = Project(tmp_path / "new" / "demo", {})
    assert invoke_init(project.root).exit_code == 0
    assert project.run_command("git", "status", "--porcelain").stdout == ""
    assert "stages/xe.py" in project.run_command("git", "ls-tree", "-r", "HEAD").stdout
    assert (project.root / "params.yaml").read_bytes() == (CHECKOUT / "params.yaml").read_bytes()
    pipeline = (project.root / "dvc.yaml").read_text().replace("- .refinecap/", "- refinecap/")
    assert pipeline == (CHECKOUT / "dvc.yaml").read_text()


@pytest.mark.parametrize("name", ["my images", 'é: #1 "x" \\1', "null"])
def test_init_writes_preset_with_data_root(tmp_path, name):
    (tmp_path / name).mkdir()
    assert invoke_init(tmp_path / "project", "--data", tmp_path / name).exit_code == 0
    actual = load_params(tmp_path / "project/params.yaml").model_dump()
    expected = load_params(CHECKOUT / "presets/photos.yaml").model_dump()
    expected["data"]["root"] = str(tmp_path / name)
    assert actual == expected


def test_init_rejects_non_empty_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("existing")
    for target in (tmp_path, tmp_path / "notes.txt"):
        result = invoke_init(target)
        assert result.exit_code == 1
        assert "not an empty directory" in result.stderr
    assert read_tree(tmp_path) == {Path("notes.txt"): b"existing"}
