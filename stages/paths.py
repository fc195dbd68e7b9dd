"""Paths of the stage outputs. They must match dvc.yaml."""

from pathlib import Path

MODELS = ("xe", "scst")
SCORED_SPLITS = ("val", "test")

IMAGES = Path("data/manifest/images.json")
REFERENCES = Path("data/manifest/captions.json")
FINGERPRINTS = Path("data/manifest/fingerprints.json")
LEAKAGE = Path("data/manifest/leakage.json")
FEATURES = Path("data/features.h5")
VOCABULARY = Path("data/text/vocabulary.json")
CORPUS = Path("data/text/corpus.safetensors")
DIAGNOSTICS = Path("metrics/diagnostics.json")
REPORT = Path("data/report/index.html")


def get_external_inputs_path(stage: str) -> Path:
    """Return the path where `prepare` writes the digests of the external inputs of `stage`."""
    return Path(f"data/inputs/{stage}.json")


def get_model_path(model_name: str) -> Path:
    return Path(f"data/models/{model_name}.safetensors")


def get_curve_path(model_name: str) -> Path:
    return Path(f"metrics/{model_name}_curve.csv")


def get_captions_path(model_name: str, split: str) -> Path:
    return Path(f"data/captions/{model_name}_{split}.json")


def get_predictions_path(model_name: str, split: str) -> Path:
    return Path(f"data/predictions/{model_name}_{split}.safetensors")


def get_scores_path(model_name: str, split: str) -> Path:
    return Path(f"metrics/{model_name}_{split}.json")
