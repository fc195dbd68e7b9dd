"""Paired comparison of two systems, each a list of caption files, experiments or revisions."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from refinecap.console import log_message
from refinecap.datasets.manifest import read_captions
from refinecap.datasets.references import read_references
from refinecap.errors import UserError
from refinecap.metrics.evaluation import build_signature, evaluate_systems, resolve_tokenizer
from refinecap.metrics.inputs.results import (
    MatchedResults,
    ReferenceImage,
    Results,
    match_results,
    read_results,
)
from refinecap.metrics.inputs.revisions import WORKSPACE, Revision, find_project_root
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.statistics.significance import Difference, compute_differences

# Stage output paths, relative to the project root. They must match stages/paths.py.
MANIFEST_PATH = "data/manifest/captions.json"
CAPTIONS_PATH_TEMPLATE = "data/captions/{model}_{split}.json"
PREDICTIONS_PATH_TEMPLATE = "data/predictions/{model}_{split}.safetensors"
MODELS = ("xe", "scst")


@dataclass(frozen=True)
class Run:
    name: str
    results: Results
    revision: Revision | None = None
    predictions_path: str | None = None
    """Path of the predictions file in `revision`."""


@dataclass(frozen=True)
class Comparison:
    a: list[Run]
    b: list[Run]
    matched: dict[str, MatchedResults]
    """Captions and references by run name, all in the same image order."""
    differences: dict[str, Difference]
    signature: str
    tokenizer: str = "auto"

    def to_dict(self) -> dict[str, dict[str, float]]:
        return {metric: asdict(difference) for metric, difference in self.differences.items()}

    @property
    def interval_note(self) -> str:
        """A note on the sources of variance that the confidence intervals include."""
        image_count = len(self.matched[self.a[0].name].ids)
        prefix = f"The intervals cover the sampling of the {image_count:,} images"
        seed_counts = len(self.a), len(self.b)
        if seed_counts == (1, 1):
            return (
                f"{prefix} only, not training seeds: another seed of either system may change "
                "the verdict."
            )
        note = f"{prefix} and training seeds ({seed_counts[0]} for A, {seed_counts[1]} for B)."
        if 1 in seed_counts:
            return f"{note} The system with one seed is assumed to have the other's seed variance."
        return note

    @property
    def verdict(self) -> str:
        b_better, a_better, neither = "B is better", "A is better", "No significant difference"
        metrics_by_outcome: dict[str, list[str]] = {b_better: [], a_better: [], neither: []}
        for metric, difference in self.differences.items():
            outcome = b_better if difference.b > difference.a else a_better
            metrics_by_outcome[outcome if difference.is_significant else neither].append(metric)
        return "At the 5% level: " + " ".join(
            f"{outcome} on {', '.join(metrics)}."
            for outcome, metrics in metrics_by_outcome.items()
            if metrics
        )


def compare_runs(
    a: Sequence[str],
    b: Sequence[str],
    *,
    references: Path | None = None,
    split: str | None = None,
    model: str = "scst",
    metrics: Collection[str] | None = None,
    resamples: int = 10_000,
    seed: int = 0,
    tokenizer: str = "auto",
) -> Comparison:
    """Compare systems `a` and `b`, each a list with one run per training seed.

    A run is a caption file, a revision, an experiment or "workspace". A revision may override
    `model`, as in "HEAD:xe". If `split` is None, revisions use the test split, and a comparison of
    files only uses the split that they cover.
    """
    for run_names in (a, b):
        if not run_names or len(set(run_names)) < len(run_names):
            raise UserError(
                f"Each system must list at least one run, each once; got {','.join(run_names)!r}."
            )
    runs = {name: _load_run(name, model, split or "test") for name in dict.fromkeys([*a, *b])}
    if references is not None and any(run.revision for run in runs.values()):
        split = None  # already used to select the caption files; `references` may have no splits
    matched, images = _match_runs(list(runs.values()), references, split)
    tokenizer = resolve_tokenizer(tokenizer, images, [run.results for run in runs.values()])
    first_results = matched[a[0]]
    if len(first_results.ids) < 2:
        raise UserError("A comparison needs at least 2 images; the references have 1.")
    for run_names in (a, b):
        if len({tuple(matched[name].captions) for name in run_names}) < len(run_names):
            log_message(
                f"Some of {', '.join(run_names)} have identical captions. "
                "Check that their seeds differ."
            )

    scorer = Scorer(first_results.references, tokenizer)
    scores = evaluate_systems([(scorer, matched[name].captions) for name in runs], metrics)
    scores_by_run = dict(zip(runs, scores, strict=True))
    differences = compute_differences(
        [scores_by_run[name] for name in a], [scores_by_run[name] for name in b], resamples, seed
    )
    signature = f"{build_signature(scorer, differences)}|resamples:{resamples}|seed:{seed}"
    return Comparison(
        [runs[name] for name in a],
        [runs[name] for name in b],
        matched,
        differences,
        signature,
        tokenizer,
    )


def _load_run(name: str, model: str, split: str) -> Run:
    path = Path(name).expanduser()
    if path.is_file():
        return Run(name, read_results(path))
    if path.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".txt"):
        raise UserError(f"Caption file not found: {name}.")
    revision_name, _, model_suffix = name.rpartition(":")
    if model_suffix.lower() in MODELS and revision_name:
        model = model_suffix.lower()
    else:
        revision_name = name
    revision = Revision(revision_name)
    results = revision.load(CAPTIONS_PATH_TEMPLATE.format(model=model, split=split), read_results)
    predictions_path = PREDICTIONS_PATH_TEMPLATE.format(model=model, split=split)
    return Run(name, Results(name, results.captions), revision, predictions_path)


def _match_runs(
    runs: list[Run], references_path: Path | None, split: str | None
) -> tuple[dict[str, MatchedResults], Sequence[ReferenceImage]]:
    """Match each run to `references_path` or its revision's manifest, in the first run's order.

    Also return the reference images of all splits.
    """
    default_images: Sequence[ReferenceImage]
    manifests: dict[str, Sequence[ReferenceImage]] = {}
    if references_path is not None:
        default_images = read_references(references_path)
    else:
        manifests = {
            run.name: run.revision.load(MANIFEST_PATH, read_captions)
            for run in runs
            if run.revision
        }
        default_images = next(iter(manifests.values())) if manifests else _read_workspace_manifest()
    matched = {
        run.name: match_results(run.results, manifests.get(run.name, default_images), split)
        for run in runs
    }
    first_name = runs[0].name
    aligned = {
        name: _align_results(name, results, first_name, matched[first_name])
        for name, results in matched.items()
    }
    return aligned, default_images


def _read_workspace_manifest() -> Sequence[ReferenceImage]:
    root = find_project_root()
    if root is None or not (root / MANIFEST_PATH).is_file():
        raise UserError("Caption files contain no references. Pass --references.")
    log_message(f"Using the {WORKSPACE} references in {MANIFEST_PATH}.")
    return read_captions(root / MANIFEST_PATH)


def _align_results(
    name: str, results: MatchedResults, target_name: str, target: MatchedResults
) -> MatchedResults:
    """Reorder `results` like `target`; raise UserError if their image ids or references differ."""
    index_by_id = {str(image_id): index for index, image_id in enumerate(results.ids)}
    target_ids = [str(image_id) for image_id in target.ids]
    if unmatched_ids := sorted(index_by_id.keys() ^ set(target_ids)):
        raise UserError(
            f"{target_name} and {name} cover different images: {len(unmatched_ids):,} ids are in "
            f"only one of them, such as {', '.join(unmatched_ids[:3])}. Compare runs on the same "
            "data and split."
        )
    conflicting_ids = [
        image_id
        for image_id, references in zip(target_ids, target.references, strict=True)
        if sorted(references) != sorted(results.references[index_by_id[image_id]])
    ]
    if conflicting_ids:
        raise UserError(
            f"{target_name} and {name} have different references for {len(conflicting_ids):,} "
            f"images, such as {', '.join(conflicting_ids[:3])}. Pass --references to score both "
            "against one set."
        )
    captions = [results.captions[index_by_id[image_id]] for image_id in target_ids]
    return MatchedResults(target.ids, target.references, captions)
