"""`refinecap upgrade`, on the files that the first release's `refinecap init` wrote."""

import sys

import pytest
import yaml
from click.testing import CliRunner
from pydantic import BaseModel

from refinecap.cli import main
from refinecap.errors import UserError
from refinecap.params import Params
from refinecap.project import upgrade
from refinecap.project.creation import create_project
from refinecap.project.params_upgrade import add_missing_keys
from refinecap.project.template_files import read_template
from tests.pipeline.projects import CHECKOUT, Project, create_first_release_project, flatten_params


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_first_release_project(Project(tmp_path, {"PYTHONPATH": str(CHECKOUT)}))


def invoke_upgrade(expected_status=0):
    result = CliRunner().invoke(main, ["upgrade"], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def read_params(project):
    return flatten_params(yaml.safe_load((project.root / "params.yaml").read_bytes()))


@pytest.mark.parametrize("stage", ["prepare", "xe"])
def test_outdated_stage_prints_one_line_instead_of_traceback(project, stage):
    result = project.run_command(sys.executable, "-m", f"stages.{stage}", expect_failure=True)
    [message] = result.stderr.splitlines()
    assert "Run `refinecap upgrade`" in message


def test_unedited_project_equals_new_project_but_keeps_parameters(project):
    old_params, old_lines = read_params(project), (project.root / "params.yaml").read_text()
    (project.root / "presets/coco.yaml").unlink()
    invoke_upgrade()
    for name, text in read_template().items():
        assert name == "params.yaml" or (project.root / name).read_text() == text
    assert read_params(project) == flatten_params(Params().model_dump(mode="json")) | old_params
    new_lines = iter((project.root / "params.yaml").read_text().splitlines())
    assert all(line in new_lines for line in old_lines.splitlines())  # a subsequence
    assert "??" not in project.run_command("git", "status", "--porcelain").stdout
    project.run_command(sys.executable, "-m", "stages.prepare", "--help")
    assert "up to date" in invoke_upgrade()


def test_committed_and_uncommitted_edits_are_kept(project):
    stage = "  publish:\n    cmd: echo done\n\n"
    replace_text(project.root / "dvc.yaml", "\nplots:\n", f"\n{stage}plots:\n")
    project.commit_all_changes()
    replace_text(project.root / ".gitignore", "/weights/\n", "/weights/\n/notes/\n")
    replace_text(project.root / "params.yaml", "lr: 0.003", "lr: 5e-5 # tuned")
    invoke_upgrade()
    expected = read_template()["dvc.yaml"].replace("\nplots:\n", f"\n{stage}plots:\n")
    assert (project.root / "dvc.yaml").read_text() == expected
    assert "/notes/\n" in (project.root / ".gitignore").read_text()
    assert "lr: 5e-5 # tuned\n" in (project.root / "params.yaml").read_text()


def test_conflict_keeps_both_sides_and_is_reported_until_resolved(project):
    path = project.root / "stages/prepare.py"
    replace_text(path, "say(dataset.summary())", "say(dataset.summary().upper())")
    for _ in range(2):
        output = invoke_upgrade(expected_status=1)
        line_number = path.read_text().splitlines().index("<<<<<<< project") + 1
        assert f"stages/prepare.py:{line_number}\n" in output
        assert "summary().upper()" in path.read_text() and "log_message(" in path.read_text()
    resolved_text = read_template()["stages/prepare.py"] + "# resolved\n"
    path.write_text(resolved_text)
    assert "up to date" in invoke_upgrade()
    assert path.read_text() == resolved_text


def test_later_upgrade_merges_from_recorded_base(tmp_path, monkeypatch):
    create_project(tmp_path, None)
    monkeypatch.chdir(tmp_path)
    template = read_template()
    for name in ("stages/xe.py", "presets/coco.yaml"):
        (tmp_path / name).write_text("# edited\n" + template[name])
    template["stages/xe.py"] += "# released\n"
    del template["presets/coco.yaml"], template["presets/flickr8k.yaml"]
    monkeypatch.setattr(upgrade, "read_template", lambda: template)
    assert "Kept presets/coco.yaml" in invoke_upgrade()
    assert (tmp_path / "stages/xe.py").read_text() == "# edited\n" + template["stages/xe.py"]
    assert (tmp_path / "presets/coco.yaml").exists()
    assert not (tmp_path / "presets/flickr8k.yaml").exists()


def test_invalid_params_file_leaves_project_unchanged(project):
    (project.root / "params.yaml").write_text("seed: [")
    assert "params.yaml is not valid" in invoke_upgrade(expected_status=1)
    assert project.run_command("git", "status", "--porcelain").stdout == " M params.yaml\n"


class RewardDefaults(BaseModel):
    epochs: int = 4
    rewards: dict[str, float] = {"CIDEr-D": 1.0}


class Defaults(BaseModel):
    scst: RewardDefaults = RewardDefaults()
    seed: int | None = None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "scst:\n    epochs: 9 # é\n\n# next\nseed: 1\n",
            "scst:\n    epochs: 9 # é\n    rewards: {CIDEr-D: 1.0}\n\n# next\nseed: 1\n",
        ),
        (
            "scst:\r\n  rewards:\r\n    BLEU-4: 2\r\n",
            "scst:\r\n  rewards:\r\n    BLEU-4: 2\r\n  epochs: 4\r\nseed: null\r\n",
        ),
        ("seed: 1", "seed: 1\nscst:\n  epochs: 4\n  rewards: {CIDEr-D: 1.0}\n"),
        ("scst: {rewards: {}}\n", "scst: {epochs: 4, rewards: {}}\nseed: null\n"),
    ],
)
def test_missing_keys_are_inserted_in_the_file_style(text, expected):
    assert add_missing_keys(text.encode(), Defaults()).decode() == expected


def test_section_that_is_not_a_mapping_is_rejected():
    with pytest.raises(UserError, match="scst should be a mapping"):
        add_missing_keys(b"scst: 3\n", Defaults())
