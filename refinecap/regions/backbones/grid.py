"""Grid regions: spatial pyramid average pooling over a timm backbone's feature map."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field

from refinecap.digests import hash_file
from refinecap.errors import UserError
from refinecap.hardware import Hardware
from refinecap.params import ExtractParams, Section
from refinecap.regions.backbones.feature_maps import (
    FeatureMap,
    compute_feature_map,
    compute_v1_feature_map,
)
from refinecap.regions.extractor import Extractor, ImageSize
from refinecap.regions.inputs import resolve_local_file
from refinecap.regions.store import Regions
from refinecap.regions.weights import download_from_hub, require_same_weights

_MAX_PIXELS_PER_BATCH = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}
_UNSUPPORTED_MODEL_ERRORS = (AssertionError, AttributeError, TypeError, ValueError, RuntimeError)


class GridIdentity(Section):
    source: Literal["grid"] = "grid"
    order: Literal["pyramid"] = "pyramid"
    backbone: str
    sha256: str
    image_size: Annotated[int, Field(ge=32, le=2048)]
    levels: Annotated[int, Field(ge=1, le=13)]
    feature_map_version: Literal[1, 2] = Field(1, exclude_if=lambda version: version == 1)
    """2 only for the backbones whose version 1 feature map is incorrect."""


def count_pyramid_levels(max_regions: int) -> int:
    """Return how many complete levels (1 x 1, 2 x 2, 3 x 3, ...) fit in `max_regions`."""
    return max(
        level for level in range(1, 15) if level * (level + 1) * (2 * level + 1) // 6 <= max_regions
    )


class GridExtractor(Extractor):
    @classmethod
    def from_params(cls, extract: ExtractParams, hardware: Hardware) -> Self:
        backbone, pretrained_config = _resolve_backbone(extract.backbone)
        path = _download_weights(pretrained_config)
        identity = GridIdentity(
            backbone=backbone,
            sha256=hash_file(path),
            image_size=extract.image_size,
            levels=count_pyramid_levels(extract.regions),
            feature_map_version=2,
        )
        extractor = cls(identity, path, hardware)
        if identity.levels > 1 and extractor._feature_map_area == 1:
            raise UserError(
                f"extract.backbone {backbone} has a 1 x 1 feature map at extract.image_size "
                f"{extract.image_size}, so all regions would be equal. Increase extract.image_size."
            )
        if extractor._matches_version_1():  # then existing stores and models remain valid
            extractor._version = 1
            del extractor.identity["feature_map_version"]
        return extractor

    @classmethod
    def from_identity(cls, identity: GridIdentity, hardware: Hardware, weights: str | None) -> Self:
        _, pretrained_config = _resolve_backbone(identity.backbone)
        path = (
            resolve_local_file("--extractor", weights)
            if weights
            else _download_weights(pretrained_config)
        )
        require_same_weights(hash_file(path), identity.sha256, path)
        return cls(identity, path, hardware)

    def __init__(self, identity: GridIdentity, weights_path: Path, hardware: Hardware) -> None:
        self.identity, self.hardware = identity.model_dump(), hardware
        self._image_size = image_size = identity.image_size
        self._level_count, self._version = identity.levels, identity.feature_map_version
        self.batch_size = max(1, _MAX_PIXELS_PER_BATCH[hardware.device.type] // image_size**2)
        self._normalized_boxes = np.array(
            [
                [column / level, row / level, (column + 1) / level, (row + 1) / level]
                for level in range(1, identity.levels + 1)
                for row in range(level)
                for column in range(level)
            ]
        )
        try:
            model = _create_backbone(identity.backbone, image_size, weights_path)
            self._model = model.to(hardware.device)
            self._pixel_mean, self._pixel_std = (
                255 * torch.tensor(self._model.pretrained_cfg[key], device=hardware.device)
                for key in ("mean", "std")
            )
            with torch.inference_mode():
                pixels = self._generate_probe_pixels()
                self._returns_tokens = self._model.forward_features(pixels).ndim == 3
                cells = self._compute_feature_map(pixels, self._version).cells
                self.feature_width, self._feature_map_area = cells.shape[1], cells[0, 0].numel()
        except _UNSUPPORTED_MODEL_ERRORS as error:
            cause = str(error).partition("\n")[0]
            if "memory" in cause:
                raise
            raise UserError(
                f"extract.backbone {identity.backbone} returns no feature map at "
                f"extract.image_size {image_size}: {cause} Use its pretrained input size, or "
                "another backbone."
            ) from error

    def _resize_image(self, image: Image.Image) -> Image.Image:
        """Resize to a square without cropping: a caption may describe any part of the image."""
        return image.resize((self._image_size, self._image_size), Image.Resampling.BICUBIC)

    def _compute_regions(
        self, pixels: torch.Tensor, original_sizes: list[ImageSize]
    ) -> list[Regions]:
        # Kernel selection depends on the shape, so pad to `batch_size` for bitwise equal results.
        padding = pixels.new_zeros(self.batch_size - len(pixels), *pixels.shape[1:])
        features = self._compute_features(torch.cat([pixels, padding])).half().cpu().numpy()
        return [
            Regions(
                image_features,
                (self._normalized_boxes * (original_size * 2)).astype(np.float32),
                size=original_size,
            )
            for image_features, original_size in zip(features, original_sizes, strict=False)
        ]

    def _compute_features(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return features of shape (batch, region_count, feature_width)."""
        pixels = (pixels - self._pixel_mean[:, None, None]) / self._pixel_std[:, None, None]
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        with self.hardware.autocast():
            feature_map = self._compute_feature_map(pixels, self._version)
        return feature_map.pool_pyramid(self._level_count)

    def _compute_feature_map(self, pixels: torch.Tensor, version: int) -> FeatureMap:
        if version == 1:
            return compute_v1_feature_map(self._model, pixels)
        return compute_feature_map(self._model, pixels, self._returns_tokens)

    def _generate_probe_pixels(self) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        pixels = torch.randn(1, 3, self._image_size, self._image_size, generator=generator)
        return pixels.to(self.hardware.device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def _matches_version_1(self) -> bool:
        pixels = self._generate_probe_pixels()
        expected = self._compute_feature_map(pixels, 2).pool_pyramid(self._level_count)
        with suppress(*_UNSUPPORTED_MODEL_ERRORS):
            actual = self._compute_feature_map(pixels, 1).pool_pyramid(self._level_count)
            return bool((actual - expected).norm() <= 1e-3 * expected.norm())
        return False


def _resolve_backbone(name: str) -> tuple[str, Any]:
    """Return the full name and `PretrainedCfg` of a model in timm's registry.

    Names outside the registry are rejected, so `name` cannot select another download source.
    """
    import timm

    model_name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    registered_names = timm.list_pretrained()
    if model_name in registered_names or (
        "." not in model_name and timm.is_model_pretrained(model_name)
    ):
        pretrained_config = timm.get_pretrained_cfg(model_name)
        if pretrained_config and pretrained_config.hf_hub_id:
            architecture = model_name.partition(".")[0]
            return f"{architecture}.{pretrained_config.tag}".rstrip("."), pretrained_config
    raise UserError(
        f"extract.backbone is {name}, but timm has no such pretrained model on huggingface.co. "
        "Use a name from timm.list_pretrained(), such as vit_small_patch14_dinov2.lvd142m."
    )


def _download_weights(pretrained_config: Any) -> Path:
    file_name = pretrained_config.hf_hub_filename or "model.safetensors"
    safetensors_name = file_name.replace("pytorch_model.bin", "model.safetensors")
    return download_from_hub(
        pretrained_config.hf_hub_id, list(dict.fromkeys([safetensors_name, file_name]))
    )


def _create_backbone(backbone: str, image_size: int, weights_path: Path) -> Any:
    import timm

    options: dict[str, Any] = {
        "pretrained": True,
        "pretrained_cfg_overlay": {"file": str(weights_path), "custom_load": False},
    }
    with torch.device("meta"):
        model_class = type(timm.create_model(backbone))
    if "img_size" in inspect.signature(model_class).parameters:
        options["img_size"] = image_size
    model: Any = timm.create_model(backbone, **options)
    return model.eval().to(memory_format=torch.channels_last)
