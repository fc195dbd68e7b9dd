"""Compare the plain model with both concept heads, across seeds, on the same features."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from refinecap.datasets.external_inputs import list_input_files
from refinecap.digests import compute_cached_digests, hash_file, hash_json
from refinecap.errors import UserError
from refinecap.extensions import list_extension_files
from refinecap.metrics.comparison import MODELS, Comparison, compare_runs
from refinecap.metrics.names import NATIVE_METRICS
from refinecap.metrics.tables import TableStyle, escape_cell, format_table
from refinecap.params import Params, load_params
from refinecap.project.dvc_cli import require_project_root, run_dvc
from refinecap.project.overrides import apply_overrides, format_dvc_overrides
from refinecap.project.queue import run_experiments
from refinecap.project.recovery import repair_lock_files

BASELINE = "plain"
VARIANT_OVERRIDES = {
    BASELINE: {"model.refine": "false"},
    "paper": {"model.refine": "true", "model.head": "paper"},
    "evidence": {"model.refine": "true", "model.head": "evidence"},
}

_OVERRIDABLE_SECTIONS = ("text", "model", "xe", "scst", "validation", "decode")
_RESULT_STAGES = ("vocab", "xe", "scst", "decode", "score")


@dataclass(frozen=True)
class StudyResult:
    split: str
    experiment_names: dict[str, list[str]]
    """By variant, one name per seed."""
    comparisons: dict[str, dict[str, Comparison]]
    """Comparisons with the baseline, by model (xe or scst) and then by head."""

    def to_dict(self) -> dict[str, object]:
        results = {
            model: {
                "means": _collect_mean_scores(comparisons),
                "against_plain": {
                    head: comparison.to_dict() for head, comparison in comparisons.items()
                },
            }
            for model, comparisons in self.comparisons.items()
        }
        return {"split": self.split, "experiments": self.experiment_names, **results}

    def format_tables(self, style: TableStyle) -> str:
        sections = []
        for model, comparisons in self.comparisons.items():
            mean_scores = _collect_mean_scores(comparisons)
            metrics = list(mean_scores[BASELINE])
            score_rows = [
                [variant, *(f"{scores[metric]:.4f}" for metric in metrics)]
                for variant, scores in mean_scores.items()
            ]
            difference_header = ["Metric", *(f"{head} - {BASELINE}" for head in comparisons)]
            difference_rows = [
                [metric, *(_format_difference(comparisons[head], metric) for head in comparisons)]
                for metric in metrics
            ]
            sections += [
                f"After {model.upper()}, on {self.split}: means over seeds, then differences "
                "with 95% intervals.",
                format_table(["Model", *metrics], score_rows, style),
                format_table(difference_header, difference_rows, style),
            ]
        first_comparison = next(iter(self.comparisons[MODELS[0]].values()))
        footnotes = (first_comparison.interval_note, f"Signature: {first_comparison.signature}")
        return "\n\n".join([*sections, *(escape_cell(text, style) for text in footnotes)])


def run_study(
    heads: Sequence[str],
    seeds: Sequence[int],
    assignments: Sequence[str],
    job_count: int,
    split: str,
    metrics: Collection[str] | None,
) -> StudyResult:
    """Each of `assignments` is KEY=VALUE for all variants, or VARIANT:KEY=VALUE for one."""
    root = require_project_root()
    os.chdir(root)  # paths in params.yaml are relative to the project root
    base_params = load_params()
    variants = [BASELINE, *heads]
    run_overrides = {
        (variant, seed): overrides | {"seed": str(seed)}
        for variant, overrides in _parse_overrides(variants, assignments).items()
        for seed in seeds
    }
    run_params = {
        run: apply_overrides(base_params, overrides) for run, overrides in run_overrides.items()
    }

    repair_lock_files(root)
    run_dvc(root, "repro", "extract", "vocab")  # otherwise concurrent jobs would each run them
    input_digests = compute_cached_digests(_list_stage_inputs(root))
    run_names = {
        (variant, seed): f"{variant}-{seed}-{_compute_experiment_hash(params, input_digests)}"
        for (variant, seed), params in run_params.items()
    }
    # Queue in seed order, so that an interrupted study has every variant of its first seeds.
    experiments = {
        run_names[run]: format_dvc_overrides(run_params[run], run_overrides[run])
        for run in sorted(run_overrides, key=lambda run: run[1])
    }
    run_experiments(root, experiments, job_count)

    names = {variant: [run_names[variant, seed] for seed in seeds] for variant in variants}
    metrics = metrics or [*NATIVE_METRICS, *["METEOR"] * base_params.score.meteor]
    comparisons = {
        model: {
            head: compare_runs(
                names[BASELINE], names[head], split=split, model=model, metrics=metrics
            )
            for head in heads
        }
        for model in MODELS
    }
    return StudyResult(split, names, comparisons)


def _parse_overrides(
    variants: Sequence[str], assignments: Sequence[str]
) -> dict[str, dict[str, str]]:
    shared_overrides: dict[str, str] = {}
    variant_overrides: dict[str, dict[str, str]] = {variant: {} for variant in variants}
    for assignment in assignments:
        target, separator, value = assignment.partition("=")
        variant, _, key = target.strip().rpartition(":")
        if not separator or (variant and variant not in variant_overrides):
            raise UserError(
                f"--set takes KEY=VALUE or VARIANT:KEY=VALUE, with a variant among "
                f"{', '.join(variant_overrides)}; not {assignment!r}."
            )
        key = key.lstrip("+")  # DVC's prefix for a new key, which is optional here
        section, _, name = key.partition(".")
        if section not in _OVERRIDABLE_SECTIONS or not name or key in VARIANT_OVERRIDES["paper"]:
            raise UserError(
                f"--set cannot change {key}. It takes keys of {', '.join(_OVERRIDABLE_SECTIONS)}, "
                "except model.refine and model.head. Set shared parameters in params.yaml."
            )
        (variant_overrides[variant] if variant else shared_overrides)[key] = value.strip()
    return {
        variant: shared_overrides | variant_overrides[variant] | VARIANT_OVERRIDES[variant]
        for variant in variants
    }


def _list_stage_inputs(root: Path) -> list[Path]:
    """Return the dependencies of `_RESULT_STAGES` that are not also their outputs."""
    stages = yaml.safe_load((root / "dvc.yaml").read_bytes())["stages"]
    dependencies = {path for name in _RESULT_STAGES for path in stages[name]["deps"]}
    outputs = {path for name in _RESULT_STAGES for path in stages[name].get("outs", ())}
    paths = [root / path for path in sorted(dependencies - outputs)]
    return [f for path in paths for f in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]


def _compute_experiment_hash(params: Params, input_digests: Sequence[str]) -> str:
    """Hash everything that affects the result, so that different runs never share a name."""
    external_paths = [
        *list_input_files("xe.start_from", params.xe.start_from),
        *list_extension_files(params, "xe"),
        *list_extension_files(params, "scst"),
    ]
    external_digests = [hash_file(path) for path in external_paths]
    settings = params.model_dump(exclude={"runtime", "data"})
    return hash_json(settings, input_digests, external_digests)[:8]


def _collect_mean_scores(comparisons: Mapping[str, Comparison]) -> dict[str, dict[str, float]]:
    differences = next(iter(comparisons.values())).differences
    mean_scores = {BASELINE: {metric: difference.a for metric, difference in differences.items()}}
    for head, comparison in comparisons.items():
        mean_scores[head] = {
            metric: difference.b for metric, difference in comparison.differences.items()
        }
    return mean_scores


def _format_difference(comparison: Comparison, metric: str) -> str:
    difference = comparison.differences[metric]
    return f"{difference.b - difference.a:+.4f} [{difference.low:+.4f}, {difference.high:+.4f}]"
