"""Build a gallery from the first run of each side of a comparison, with the workspace's images."""

from contextlib import chdir, suppress
from pathlib import Path
from typing import cast

import yaml

from refinecap.console import log_message
from refinecap.datasets.image_directory import get_image_directory
from refinecap.datasets.manifest import read_captions, read_images
from refinecap.errors import UserError
from refinecap.metrics.comparison import MANIFEST_PATH, Comparison, Run
from refinecap.metrics.inputs.results import MatchedResults
from refinecap.metrics.inputs.revisions import WORKSPACE, Revision, find_project_root
from refinecap.metrics.names import Tokenizer
from refinecap.params import load_params
from refinecap.predictions import Predictions
from refinecap.report.gallery import Gallery, System
from refinecap.report.images import GalleryImage, find_images

IMAGE_LIST_PATH = "data/manifest/images.json"
FEATURES_PATH = "data/features.h5"


def build_comparison_gallery(comparison: Comparison) -> Gallery:
    runs = comparison.a[0], comparison.b[0]
    system_a, system_b = (
        System(run.name, comparison.matched[run.name].captions, _load_predictions(run))
        for run in runs
    )
    matched_results = comparison.matched[system_a.name]
    images = _find_workspace_images(matched_results, runs)
    if images is None:
        log_message(
            "The page has no thumbnails: they require a project whose workspace has these images."
        )
    return Gallery(
        matched_results.ids,
        matched_results.references,
        (system_a, system_b),
        images,
        cast(Tokenizer, comparison.tokenizer),
    )


def _load_predictions(run: Run) -> Predictions | None:
    if run.revision and run.predictions_path:
        try:
            return run.revision.load(run.predictions_path, Predictions.load)
        except UserError as error:
            log_message(f"The page shows no concepts for {run.name}. {error}")
    return None


def _find_workspace_images(
    matched_results: MatchedResults, runs: tuple[Run, Run]
) -> list[GalleryImage] | None:
    root = find_project_root()
    if root is None or not all(
        (root / path).is_file() for path in (MANIFEST_PATH, IMAGE_LIST_PATH)
    ):
        return None
    # Image ids can collide across datasets, so also require a common reference caption per image.
    captions_by_id = {
        str(image.id): set(image.captions) for image in read_captions(root / MANIFEST_PATH)
    }
    for image_id, references in zip(matched_results.ids, matched_results.references, strict=True):
        if captions_by_id.get(str(image_id), set()).isdisjoint(references):
            return None
    # Concepts store region indices, which are valid only for the feature store of their own run.
    revisions = [Revision(WORKSPACE), *(run.revision for run in runs if run.revision)]
    hashes = set(map(_read_features_hash, revisions))
    has_boxes = (root / FEATURES_PATH).is_file() and len(hashes) == 1 and None not in hashes
    with chdir(root):
        image_directory = get_image_directory(load_params().data)
    image_list = read_images(root / IMAGE_LIST_PATH)
    features_path = root / FEATURES_PATH if has_boxes else None
    return find_images(matched_results.ids, image_list, image_directory, features_path)


def _read_features_hash(revision: Revision) -> str | None:
    with suppress(UserError, yaml.YAMLError, AttributeError):  # dvc.lock is missing or corrupt
        return revision.load("dvc.lock", _parse_features_hash)
    return None


def _parse_features_hash(lock_path: Path) -> str | None:
    stages = yaml.safe_load(lock_path.read_bytes()).get("stages", {}).values()
    outputs = (output for stage in stages for output in stage.get("outs", ()))
    return next((output.get("md5") for output in outputs if output["path"] == FEATURES_PATH), None)
