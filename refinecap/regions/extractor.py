"""Base class of the grid and detector extractors: image decoding, batching and output checks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from refinecap.datasets.images import ImageSource, load_image
from refinecap.digests import hash_file
from refinecap.errors import UserError
from refinecap.formats import Array
from refinecap.hardware import Hardware
from refinecap.parallel import map_in_threads
from refinecap.regions.store import Regions, is_finite

CODE_REVISION = 0
"""Increment this after an edit that changes the features, so that stored ones are not reused."""

ImageSize = tuple[int, int]
"""(width, height) in pixels."""


class HashedImageFile(NamedTuple):
    """An image file that is rejected if its content no longer has this SHA-256."""

    path: Path
    digest: str | None


class _DecodedImage(NamedTuple):
    pixels: Array
    original_size: ImageSize


class Extractor(ABC):
    identity: dict[str, Any]
    """JSON-serialisable record of every setting that affects the features."""
    feature_width: int
    """Dimension of a region's feature vector."""
    hardware: Hardware
    batch_size: int

    @abstractmethod
    def _resize_image(self, image: Image.Image) -> Image.Image: ...

    @abstractmethod
    def _compute_regions(
        self, pixels: torch.Tensor, original_sizes: list[ImageSize]
    ) -> list[Regions]:
        """`pixels` is float RGB in [0, 255], of shape (batch, 3, height, width)."""

    def extract_regions(
        self, images: Iterable[ImageSource | HashedImageFile], num_workers: int = 2
    ) -> Iterator[Regions | UserError]:
        """Yield each image's regions in order, or a `UserError` for an invalid image."""
        # Batch only images of equal shape: padding would change their regions.
        for _, group in groupby(self._prefetch_images(images, num_workers), key=_get_shape):
            while batch := list(islice(group, self.batch_size)):
                yield from (item for item in batch if isinstance(item, UserError))
                if valid_images := [item for item in batch if isinstance(item, _DecodedImage)]:
                    yield from self._extract_batch(valid_images)

    @torch.inference_mode()
    def _extract_batch(self, batch: list[_DecodedImage]) -> list[Regions]:
        pixels = torch.from_numpy(np.stack([image.pixels for image in batch]))
        pixels = pixels.to(self.hardware.device).permute(0, 3, 1, 2).float()  # channels_last
        batch_regions = self._compute_regions(pixels, [image.original_size for image in batch])
        if not all(is_finite(regions.features) for regions in batch_regions):
            raise UserError(
                "The extractor's features contain NaN or exceed the float16 range (65,504). Check "
                "that its weights are not corrupt and were trained with this extract.config."
            )
        return batch_regions

    def _prefetch_images(
        self, images: Iterable[ImageSource | HashedImageFile], num_workers: int
    ) -> Iterator[_DecodedImage | UserError]:
        # Decode a PIL image before requesting the next item: the caller may close or reuse it.
        sources = (
            self._decode_image(image) if isinstance(image, Image.Image) else image
            for image in images
        )
        prefetch_count = 2 * max(num_workers, self.batch_size)
        return map_in_threads(self._decode_image, sources, num_workers, prefetch_count)

    def _decode_image(
        self, source: ImageSource | HashedImageFile | _DecodedImage | UserError
    ) -> _DecodedImage | UserError:
        if isinstance(source, _DecodedImage | UserError):
            return source
        try:
            image = (
                _load_and_verify(source)
                if isinstance(source, HashedImageFile)
                else load_image(source)
            )
            return _DecodedImage(np.asarray(self._resize_image(image)), image.size)
        except UserError as error:
            return error


def _load_and_verify(file: HashedImageFile) -> Image.Image:
    image = load_image(file.path)
    # Hash after decoding, so that a replacement during decoding is also detected.
    with suppress(FileNotFoundError):
        if hash_file(file.path) == file.digest:
            return image
    raise UserError(f"{file.path} changed after the prepare stage. Run `dvc repro` again.")


def _get_shape(item: _DecodedImage | UserError) -> tuple[int, ...] | None:
    return item.pixels.shape if isinstance(item, _DecodedImage) else None
