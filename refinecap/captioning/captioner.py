"""`Captioner.load(path).caption(images)`. docs/captioning.md describes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch

from refinecap.captioning.options import CaptionOptions
from refinecap.captioning.sources import RegionSource
from refinecap.decoding.batching import select_batch_size
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import DecodingStrategy
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import build_region_batch
from refinecap.engine.kernels.constants import MASKED_LOGIT
from refinecap.errors import UserError
from refinecap.formats import Array
from refinecap.hardware import select_hardware
from refinecap.model.network import RegionBatch
from refinecap.model.storage import Model
from refinecap.params import RuntimeParams
from refinecap.regions.store import Regions, normalize_boxes
from refinecap.text.vocabulary import END

FilePath = str | PathLike[str]


@dataclass(frozen=True)
class Candidate:
    caption: str
    log_probability: float
    cut: bool
    """True if the caption was truncated at `max_length`, before the end token."""


@dataclass(frozen=True)
class Concept:
    word: str
    confidence: float
    region: int | None
    """The index of the concept's highest-scoring region, or None if the head names none."""
    box: tuple[float, ...] | None
    """That region's (left, top, right, bottom) in image pixels, or None if it has no box."""


@dataclass(frozen=True)
class Description:
    candidates: list[Candidate]
    concepts: list[Concept]

    @property
    def caption(self) -> str:
        return self.candidates[0].caption


class Captioner:
    def __init__(
        self, models: Sequence[Model], extractor: str | None, runtime: RuntimeParams
    ) -> None:
        hardware = select_hardware(runtime)
        self._model = models[0]
        self._execution = Execution.from_hardware(hardware, optimize=runtime.optimize)
        self._generator = CaptionGenerator([model.network for model in models], self._execution)
        self._source = RegionSource(models[0], hardware, extractor)

    @classmethod
    def load(
        cls,
        path: FilePath | Sequence[FilePath],
        extractor: FilePath | None = None,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        precision: Literal["auto", "fp32"] = "auto",
        project_directory: FilePath | None = None,
        optimize: bool = True,
    ) -> Self:
        """Load a model file, or several as an ensemble that averages token probabilities."""
        paths = [Path(path)] if isinstance(path, str | PathLike) else list(map(Path, path))
        if not paths:
            raise UserError("`path` is empty. Pass at least one model file.")
        if device not in ("auto", "cpu", "cuda") or precision not in ("auto", "fp32"):
            raise UserError(
                f"Got device={device!r} and precision={precision!r}. `device` must be auto, cpu "
                "or cuda (PyTorch's current GPU), and `precision` must be auto or fp32."
            )
        project = None if project_directory is None else Path(project_directory)
        first_model, *other_models = models = [Model.load(path, project) for path in paths]
        for other_model, other_path in zip(other_models, paths[1:], strict=True):
            other_model.require_extractor(first_model.extractor, other_path)
            network, other_network = first_model.network, other_model.network
            if (
                network.vocabulary.words != other_network.vocabulary.words
                or network.sizes != other_network.sizes
            ):
                raise UserError(
                    f"{paths[0]} and {other_path} differ in vocabulary, region shape or maximum "
                    "length. An ensemble needs models trained with the same data, `extract` and "
                    "`text`."
                )
        runtime = RuntimeParams(device=device, precision=precision, optimize=optimize)
        return cls(models, None if extractor is None else str(extractor), runtime)

    def caption(self, images: Any, **options: Any) -> list[str]:
        """Return a caption for each path, PIL image, pixel array or feature array."""
        return [description.caption for description in self.describe(images, **options)]

    def describe(self, images: Any, **options: Any) -> list[Description]:
        """Return each image's candidates and top concepts. An invalid image raises `UserError`."""
        descriptions = []
        for result in self.stream(images, **options):
            if isinstance(result, UserError):
                raise result
            descriptions.append(result)
        return descriptions

    def stream(self, images: Any, **options: Any) -> Iterator[Description | UserError]:
        """Like `describe`, but lazy, and yields an invalid image's error instead of raising it."""
        parsed_options = CaptionOptions.from_dict(options)
        strategy = parsed_options.build_decoding_strategy(self._model.decoding)
        rng = np.random.default_rng(parsed_options.seed)
        region_stream = self._source.iter_regions(self._source.to_image_iterable(images))
        batch_size = select_batch_size(self._execution, strategy.width, None)
        while batch := list(islice(region_stream, batch_size)):
            valid_regions = [regions for regions in batch if isinstance(regions, Regions)]
            descriptions = self._describe_batch(valid_regions, strategy, parsed_options, rng)
            yield from (next(descriptions) if isinstance(item, Regions) else item for item in batch)

    def _collate_regions(self, batch: list[Regions]) -> RegionBatch:
        sizes = self._model.network.sizes
        if self._execution.static_shapes:  # each batch size costs a CUDA graph
            batch = batch + batch[-1:] * (2 ** (len(batch) - 1).bit_length() - len(batch))
        counts = np.array([min(len(regions.features), sizes.max_regions) for regions in batch])
        features = np.zeros((len(batch), sizes.max_regions, sizes.feature_width), np.float16)
        boxes = np.zeros((*features.shape[:2], 4), np.float32)
        for index, (regions, count) in enumerate(zip(batch, counts, strict=True)):
            features[index, :count] = regions.features[:count]
            boxes[index, :count] = regions.boxes[:count]
        image_sizes = np.array([regions.size for regions in batch])
        for network in self._generator.networks:
            network.require_boxes(bool(image_sizes.all()), "an array of features")
        boxes = normalize_boxes(boxes, image_sizes)
        return build_region_batch(torch.from_numpy(features), boxes, counts, self._execution.device)

    def _describe_batch(
        self,
        batch: list[Regions],
        strategy: DecodingStrategy,
        options: CaptionOptions,
        rng: np.random.Generator,
    ) -> Iterator[Description]:
        sizes, vocabulary = self._model.network.sizes, self._model.network.vocabulary
        contexts, concepts = self._generator.encode_with_concepts(self._collate_regions(batch))
        noise = np.zeros((len(concepts.confidences), strategy.width, sizes.max_length), np.float32)
        rng.random(dtype=np.float32, out=noise[: len(batch)])
        uniforms = torch.from_numpy(noise).to(self._execution.device)
        results = (*self._generator.generate(contexts, strategy, uniforms), *concepts)
        for regions, tokens, log_probs, confidences, top_regions in zip(
            batch, *(tensor[: len(batch)].cpu().numpy() for tensor in results), strict=True
        ):
            candidates = [
                Candidate(vocabulary.decode(caption), float(log_prob), END not in caption)
                for caption, log_prob in zip(tokens[: options.n_best], log_probs, strict=False)
                if log_prob > MASKED_LOGIT / 2
            ]
            top_indices = np.argsort(-confidences, kind="stable")[: options.concepts]
            top_concepts = [
                Concept(
                    vocabulary.concepts[k],
                    float(confidences[k]),
                    *_get_region_box(regions, top_regions[k]),
                )
                for k in top_indices
                if confidences[k]
            ]
            yield Description(candidates, top_concepts)


def _get_region_box(regions: Regions, index: Array) -> tuple[int | None, tuple[float, ...] | None]:
    if index < 0:
        return None, None
    box = regions.boxes[index]
    coordinates = tuple(round(coordinate, 1) for coordinate in box.tolist()) if box.any() else None
    return int(index), coordinates
