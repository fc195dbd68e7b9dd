"""Convert `Captioner` inputs (paths, PIL images, pixel arrays or features) to `Regions`."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from refinecap.errors import UserError
from refinecap.hardware import Hardware
from refinecap.model.storage import Model
from refinecap.params import ExtractParams, load_params
from refinecap.regions.loading import Extractor, open_extractor, reopen_extractor
from refinecap.regions.store import Regions

_MAX_IMAGE_CHANNELS = 4


class RegionSource:
    def __init__(self, model: Model, hardware: Hardware, extractor: str | None) -> None:
        self._model, self._hardware, self._extractor_name = model, hardware, extractor
        self._sizes = model.network.sizes

    def to_image_iterable(self, images: Any) -> Iterable[Any]:
        """Return a batch or an iterable of images unchanged, and wrap a single image in a list."""
        if hasattr(images, "ndim"):
            is_batch = images.ndim == 4 or (images.ndim == 3 and self._is_feature_array(images))
            return images if is_batch else [images]
        return images if isinstance(images, Iterable) and not isinstance(images, str) else [images]

    def iter_regions(self, images: Iterable[Any]) -> Iterator[Regions | UserError]:
        for are_features, group in groupby(images, key=self._is_feature_array):
            if are_features:
                yield from map(self._convert_features, group)
            else:
                yield from self._extractor.extract_regions(group)

    def _is_feature_array(self, image: Any) -> bool:
        """Return True for a float array whose last dimension exceeds `_MAX_IMAGE_CHANNELS`."""
        is_float = "float" in str(getattr(image, "dtype", ""))
        return is_float and image.ndim > 1 and image.shape[-1] > _MAX_IMAGE_CHANNELS

    def _convert_features(self, array: Any) -> Regions | UserError:
        features = np.asarray(array.detach().float().cpu() if hasattr(array, "detach") else array)
        if features.ndim != 2 or features.shape[1] != self._sizes.feature_width:
            return UserError(
                f"Invalid array shape {features.shape}: expected features of shape (regions, "
                f"{self._sizes.feature_width}) or an image of shape (height, width, 3)."
            )
        # Trailing all-zero rows are padding.
        region_count = 1 + np.flatnonzero(features.any(1)).max(initial=-1)
        if region_count > self._sizes.max_regions:
            return UserError(
                f"The features have {region_count} regions, but the model's maximum is "
                f"{self._sizes.max_regions}. Truncate them, or pass an image of shape "
                "(height, width, 3)."
            )
        with np.errstate(over="ignore"):
            features = features[:region_count].astype(np.float16)
        if not region_count or not np.isfinite(features).all():
            return UserError(
                "The features are all zero, or contain NaN or values beyond float16's 65,504."
            )
        return Regions(features, np.zeros((len(features), 4), np.float32))

    @cached_property
    def _extractor(self) -> Extractor:
        model, extractor_name = self._model, self._extractor_name
        is_imported = model.extractor.get("source") == "file"
        if (
            extractor_name
            and extractor_name.endswith((".yaml", ".yml"))
            and Path(extractor_name).is_file()
        ):
            extractor = open_extractor(load_params(Path(extractor_name)).extract, self._hardware)
            if not is_imported:
                model.require_extractor(extractor.identity, "this model")
        elif not is_imported:
            return reopen_extractor(model.extractor, self._hardware, extractor_name)
        elif extractor_name:
            settings = ExtractParams(
                source="detector", weights=extractor_name, regions=self._sizes.max_regions
            )
            extractor = open_extractor(settings, self._hardware)
        else:
            raise UserError(
                "This model was trained on imported features, so it has no extractor for new "
                "images. Pass --extractor (in Python, extractor=) with a parameter file whose "
                "`extract` section names the detector that produced the features, such as "
                "presets/coco.yaml."
            )
        if extractor.feature_width != self._sizes.feature_width:
            raise UserError(
                f"{extractor_name} has feature width {extractor.feature_width}, but the model "
                f"expects {self._sizes.feature_width}. Pass the extractor of its features."
            )
        return extractor
