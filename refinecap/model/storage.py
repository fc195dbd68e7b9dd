"""The model file: weights stored with their settings, vocabulary and extractor identity."""

import re
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Self

import torch

from refinecap.console import log_message
from refinecap.errors import UserError
from refinecap.formats import Array, Format, format_rerun_hint
from refinecap.model.network import ModelDimensions, RefineCap
from refinecap.params import DecodeParams, ModelParams
from refinecap.text.vocabulary import Vocabulary

MODEL_FORMAT = Format(
    "model",
    2,
    lambda path: (
        "If it is a copy, copy it again. Otherwise: "
        + format_rerun_hint("scst" if path.stem == "scst" else "xe")
    ),
)
# The header keys of the `ModelDimensions` fields, in order. The file format fixes their spelling.
_SIZES_KEYS = ("slots", "feature_width", "steps")
# The keys of an extractor's identity that no parameter sets.
_EXTRACTOR_CODE_KEYS = {"feature_map_version", "saved_anchors", "pooled_grid", "code_revision"}


def convert_to_array(tensor: torch.Tensor) -> Array:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def migrate_weight_name(name: str, version: int) -> str:
    """Version 1 had no `Encoder` and `Decoder` modules around the layers and the embedding."""
    if version > 1:
        return name
    name = re.sub(r"^(encoder|decoder)\.", r"\1.layers.", name)
    return re.sub(r"^embedding\.", "decoder.embedding.", name)


@dataclass(frozen=True)
class Model:
    network: RefineCap
    extractor: dict[str, Any]
    """The identity of the extractor that produced the training features."""
    decoding: DecodeParams
    """The beam width and length penalty used in validation."""
    epoch: int = 0
    """The epoch of these weights, counted across all training phases."""
    training_images: tuple[str, ...] = ()
    """Fingerprints of the images that it was trained on. Version 1 did not record them."""

    def save(self, path: Path) -> None:
        network = self.network
        header = {
            "settings": network.settings.model_dump(),
            "sizes": dict(zip(_SIZES_KEYS, astuple(network.sizes), strict=True)),
            "vocabulary": network.vocabulary.to_dict(),
            "extractor": self.extractor,
            "decoding": self.decoding.model_dump(include=set(DecodeParams.model_fields)),
            "epoch": self.epoch,
            "training_images": self.training_images,
            "extension_digests": network.extension_digests,
        }
        weights = {name: convert_to_array(tensor) for name, tensor in network.state_dict().items()}
        MODEL_FORMAT.write_arrays(path, weights, header)

    @classmethod
    def load(cls, path: Path, project_directory: Path | None = None) -> Self:
        """Extensions are imported only from `project_directory`; the file itself holds no code."""
        if not path.is_file():
            raise UserError(f"There is no model file at {path}. `dvc repro` writes data/models/.")
        arrays, header = MODEL_FORMAT.read_arrays(path)
        try:
            settings = ModelParams.model_validate(header["settings"])
            vocabulary = Vocabulary.from_dict(header["vocabulary"])
            sizes = ModelDimensions(*(int(header["sizes"][key]) for key in _SIZES_KEYS))
            decoding = DecodeParams.model_validate(header["decoding"])
            metadata = dict(header["extractor"]), decoding, int(header["epoch"])
            training_images = tuple(header.get("training_images", ()))
            digests = dict(header.get("extension_digests", {}))
        except (KeyError, TypeError, ValueError, UserError) as error:
            raise MODEL_FORMAT.build_corruption_error(path, f"invalid header ({error})") from error
        files = ", ".join(f"extensions/{name}.py" for name in settings.extension_names.values())
        if files and project_directory is None:
            raise UserError(
                f"{path} needs {files} from the project that trained it. Name that project with "
                "--project-directory (in Python, project_directory=). This runs the code there."
            )
        with torch.random.fork_rng(devices=[]):  # preserve the caller's RNG state
            network = RefineCap(settings, sizes, vocabulary, project_directory)
        weights = {
            migrate_weight_name(name, header["version"]): torch.from_numpy(array)
            for name, array in arrays.items()
        }
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            if not files:
                raise MODEL_FORMAT.build_corruption_error(path, error) from error
            raise UserError(
                f"The weights in {path} do not fit the current {files}. Restore the code that it "
                f"was trained with, or train it again. {error}"
            ) from error
        if digests != network.extension_digests:
            log_message(f"Note: {files} changed after {path} was trained; using the current code.")
        return cls(network.eval(), *metadata, training_images)

    def require_extractor(self, extractor: dict[str, Any], model_name: object) -> None:
        """Raise `UserError` unless `extractor` is the identity that the model was trained with."""
        keys = sorted(self.extractor.keys() | extractor.keys())
        keys = [key for key in keys if extractor.get(key) != self.extractor.get(key)]
        if not keys:
            return
        mismatches = (f"{k} is {extractor.get(k)!r}, not {self.extractor.get(k)!r}" for k in keys)
        remedy = "Use the `extract` settings that it was trained with."
        if set(keys) <= _EXTRACTOR_CODE_KEYS:
            remedy = "The extractor's code has changed since, so train that model again."
        raise UserError(
            f"These features come from another extractor than those of {model_name}: "
            f"{'; '.join(mismatches)}. {remedy}"
        )
