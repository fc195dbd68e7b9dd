"""Shared by the xe and scst stages: input loading and the checkpoint key."""

from collections.abc import Sequence
from pathlib import Path

import torch

from refinecap.datasets.manifest import read_captions
from refinecap.digests import compute_cached_digests
from refinecap.hardware import Hardware
from refinecap.params import Params
from refinecap.regions.store import FeatureStore
from refinecap.scratch import compute_scratch_key
from refinecap.text.corpus import Corpus
from refinecap.training.context import TrainingInputs
from stages import paths

_SOURCE_PACKAGES = (
    "training",
    "decoding",
    "engine",
    "model",
    "metrics",
    "text",
    "regions",
    "datasets",
)


def load_training_inputs() -> TrainingInputs:
    references = [image.captions for image in read_captions(paths.REFERENCES)]
    return TrainingInputs(FeatureStore(paths.FEATURES), Corpus.load(paths.CORPUS), references)


def compute_checkpoint_key(
    params: Params, hardware: Hardware, sections: set[str], input_paths: Sequence[Path]
) -> str:
    settings = params.model_dump(include={"seed", "validation", *sections})
    input_digests = compute_cached_digests(
        [paths.FEATURES, paths.CORPUS, paths.REFERENCES, *input_paths]
    )
    # These change the rounding and the dropout masks, so a run must not switch midway.
    numerics = torch.__version__, hardware.device.type, str(hardware.dtype), params.runtime.optimize
    return compute_scratch_key(_SOURCE_PACKAGES, settings, input_digests, numerics)
