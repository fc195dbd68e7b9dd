"""Tests of the commands in docs/experiments.md."""

import json
import re
from dataclasses import dataclass

import numpy as np
import pytest

from refinecap.metrics.names import BLEU_ORDERS
from refinecap.model.storage import MODEL_FORMAT
from stages import paths
from tests.pipeline.projects import STAGES, Project

METRIC_FILES = {f"metrics/{m}_{s}.json" for m in ("xe", "scst") for s in ("val", "test")}


@dataclass(frozen=True)
class AblationResult:
    project: Project
    """A copy of the workspace after the experiment, before the baseline is restored."""
    executed_stages: list[str]
    executed_stages_after_restore: list[str]


def read_scores(project, file="metrics/scst_test.json"):
    content = json.loads((project.root / file).read_bytes())
    return {name: value for name, value in content.items() if name not in ("images", "references")}


def assert_same_scores(study_scores, expected_scores):
    """For a BLEU order with no match, a study reports 0 and a metric file the smoothing term."""
    zero_scores = {name: 0 for name in BLEU_ORDERS[1:] if study_scores[name] == 0}
    assert study_scores == pytest.approx(expected_scores | zero_scores, abs=1e-5)


def read_metrics_diff(project, *options):
    return json.loads(project.run_command("dvc", "metrics", "diff", "--json", *options).stdout)


def read_experiment_file(project, name, file):
    refs = project.run_command(
        "git", "for-each-ref", "--format=%(refname)", f"refs/exps/*/*/{name}"
    )
    return project.run_command("git", "show", f"{refs.stdout.strip()}:{file}").stdout


@pytest.fixture(scope="module")
def project(completed_project, tmp_path_factory):
    """A copy under a non-ASCII path, which DVC's temporary workspaces must handle."""
    project = completed_project.copy_workspace(tmp_path_factory.mktemp("experiments") / "prüfung猫")
    yield project
    project.run_command("dvc", "queue", "stop", "--kill")


@pytest.fixture(scope="module")
def ablation(project, tmp_path_factory):
    """The result of the paper's ablation. Restores `project` to the baseline afterwards."""
    executed_stages = project.run_stages("exp", "run", "-n", "plain", "-S", "model.refine=false")
    snapshot = project.copy_workspace(tmp_path_factory.mktemp("ablation") / "project")
    project.run_command("git", "restore", "params.yaml", "dvc.lock", "metrics")
    return AblationResult(snapshot, executed_stages, project.run_stages("repro"))


def test_second_repro_runs_only_prepare(project):
    assert project.run_stages("repro") == ["prepare"]
    assert project.run_command("git", "status", "--porcelain").stdout == ""


def test_ablation_reruns_from_xe_and_trains_different_model(completed_project, ablation):
    assert ablation.executed_stages == ["prepare", *list(STAGES)[3:]]
    for model_name in paths.MODELS:
        path = paths.get_model_path(model_name)
        baseline_weights, baseline_header = MODEL_FORMAT.read_arrays(completed_project.root / path)
        weights, header = MODEL_FORMAT.read_arrays(ablation.project.root / path)
        assert baseline_header["settings"]["refine"]
        assert header["settings"] == baseline_header["settings"] | {"refine": False}
        assert weights.keys() < baseline_weights.keys()  # no concept head
        assert not np.array_equal(weights["output.weight"], baseline_weights["output.weight"])


def test_metrics_diff_reports_exactly_the_changed_scores(completed_project, ablation):
    all_scores, changed_scores = {}, {}
    for file in METRIC_FILES:
        old_scores, new_scores = (
            read_scores(completed_project, file),
            read_scores(ablation.project, file),
        )
        assert "CIDEr-D" in old_scores
        for metric, old in old_scores.items():
            entry = {"old": old, "new": new_scores[metric], "diff": new_scores[metric] - old}
            all_scores.setdefault(file, {})[metric] = entry
            if entry["diff"]:
                changed_scores.setdefault(file, {})[metric] = entry
    assert read_metrics_diff(ablation.project) == changed_scores
    # Two tiny models can tie on any score, depending on precision. `--all` also reports ties.
    full_diff = read_metrics_diff(ablation.project, "--all")
    for entries in full_diff.values():
        assert entries.pop("images")["diff"] == 0
        assert len(set(entries.pop("references").values())) == 1
    assert full_diff == all_scores


def test_restoring_baseline_does_not_retrain(project, completed_project, ablation):
    assert ablation.executed_stages_after_restore == ["prepare"]
    assert project.hash_outputs() == completed_project.hash_outputs()


def test_compare_accepts_revision_and_experiment(project, ablation):
    result = project.run_command(
        "refinecap", "compare", "HEAD", "plain", "--metrics=CIDEr-D", "--json"
    )
    output = json.loads(result.stdout)["CIDEr-D"]
    expected = read_scores(project)["CIDEr-D"], read_scores(ablation.project)["CIDEr-D"]
    assert (output["a"], output["b"]) == pytest.approx(expected, abs=1e-5)


def test_plots_include_both_runs_and_both_phases(project, ablation):
    plots = json.loads(
        project.run_command("dvc", "plots", "diff", "HEAD", "plain", "--json").stdout
    )
    assert not plots.get("errors")
    for name in ("CIDEr-D", "BLEU-1", "BLEU-4", "loss"):
        points = plots["data"][f"Validation {name}"][0]["content"]["data"]["values"]
        series = {(point["rev"], point["phase"]) for point in points}
        assert series >= {(rev, phase) for rev in ("HEAD", "plain") for phase in ("xe", "scst")}
    points = plots["data"]["SCST reward and baseline"][0]["content"]["data"]["values"]
    assert {point["field"] for point in points} == {"reward", "baseline"}


def test_temp_experiment_accepts_extensions_and_scientific_notation(project):
    overrides = ("xe.lr=5e-5", "model.encoder=memory_slots", "+scst.rewards.distinct_words=0.5")
    options = (f"--set-param={override}" for override in overrides)
    executed_stages = project.run_stages("exp", "run", "--temp", "-n", "extended", *options, "scst")
    assert executed_stages == ["prepare", "xe", "scst"]
    curve = read_experiment_file(project, "extended", paths.get_curve_path("scst"))
    assert "distinct_words" in curve.splitlines()[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.refin=false", "model.refin: no such parameter. Did you mean model.refine?"),
        ("model.refine=flase", "model.refine: should be a valid boolean, not 'flase'"),
    ],
)
def test_invalid_parameter_fails_in_prepare(project, override, message):
    result = project.run_command("dvc", "exp", "run", "--temp", "-S", override, expect_failure=True)
    assert message in result.stderr
    assert re.findall(r"Running stage '(\w+)'", result.stdout) == ["prepare"]


def test_study_reports_failure_and_resumes(project, ablation):
    command = ("refinecap", "study", "--seeds=0", "--head=evidence", "--split=test", "--json")
    failed_result = project.run_command(*command, "-S", "plain:xe.lr=1e30", expect_failure=True)
    assert "1 of 2 experiments failed" in failed_result.stderr
    assert "Lower xe.lr" in failed_result.stderr

    result = project.run_command(*command)
    assert "1 of 2 experiments are already finished" in result.stderr
    output = json.loads(result.stdout)["scst"]
    assert_same_scores(output["means"]["plain"], read_scores(ablation.project))
    assert_same_scores(output["means"]["evidence"], read_scores(project))
    difference = output["against_plain"]["evidence"]["CIDEr-D"]
    assert difference["low"] <= difference["b"] - difference["a"] <= difference["high"]
    # Scores can tie, so identify each variant's model by its loss curve.
    curve_path = paths.get_curve_path("xe")
    curves = {
        variant: read_experiment_file(project, name, curve_path)
        for variant, [name] in json.loads(result.stdout)["experiments"].items()
    }
    assert curves["plain"] == (ablation.project.root / curve_path).read_text()
    assert curves["evidence"] == (project.root / curve_path).read_text()
    assert curves["plain"] != curves["evidence"]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("plain:xe.lrr=1", "Did you mean xe.lr?"),
        ("ours:xe.lr=1", "a variant among plain, paper, evidence"),
        ("extract.regions=3", "cannot change extract.regions"),
    ],
)
def test_study_rejects_invalid_override_before_running_stages(project, assignment, message):
    result = project.run_command("refinecap", "study", "-S", assignment, expect_failure=True)
    assert message in result.stderr
    assert "Running stage" not in result.stderr
