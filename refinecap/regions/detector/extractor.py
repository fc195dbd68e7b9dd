"""Region extraction with a detectron2 C4 Faster R-CNN: RPN proposals, res5 features, selection."""

import warnings
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from refinecap.datasets.demo.cache import SCENE_SIZE
from refinecap.errors import UserError
from refinecap.hardware import Hardware
from refinecap.params import ExtractParams, Proportion, Section
from refinecap.regions.detector.box_head import BoxHead
from refinecap.regions.detector.checkpoints import (
    Checkpoint,
    build_detector,
    find_saved_anchors,
    load_checkpoint,
)
from refinecap.regions.detector.compat import ImageList
from refinecap.regions.detector.layers import FusedConv2d, build_fused_backbone, disable_tf32
from refinecap.regions.detector.selection import RegionSelector
from refinecap.regions.detector.settings import DetectorSettings, read_settings
from refinecap.regions.extractor import Extractor, ImageSize
from refinecap.regions.inputs import (
    DEMO_INPUT_ERROR,
    DEMO_WEIGHTS,
    is_local_weights,
    parse_zoo_name,
)
from refinecap.regions.store import Regions
from refinecap.regions.weights import require_same_weights

_MIN_SIDE_PIXELS = 16  # the stride of res4

warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming")  # detectron2's anchor generator


class DetectorIdentity(Section):
    source: Literal["detector"] = "detector"
    order: Literal["confidence"] = "confidence"
    weights: str | None
    """`extract.weights`, or None for a local file, whose path does not identify its content."""
    sha256: str
    settings: DetectorSettings
    regions: Annotated[int, Field(ge=1, le=1000)]
    min_regions: Annotated[int, Field(ge=1, le=1000)]
    min_confidence: Proportion
    saved_anchors: bool = Field(False, exclude_if=lambda value: not value)
    """Whether the checkpoint's anchors are used. `settings.caffe_pooling` already implies it."""


class DetectorExtractor(Extractor):
    # One image's hundreds of proposals already form a batch. With one image per batch, its features
    # are also bitwise independent of other images.
    batch_size = 1

    @classmethod
    def from_params(cls, extract: ExtractParams, hardware: Hardware) -> Self:
        settings, checkpoint = read_settings(extract), load_checkpoint(extract.weights)
        weights_name = parse_zoo_name(extract.weights) or extract.weights
        identity = DetectorIdentity(
            weights=None if is_local_weights(extract.weights) else weights_name,
            sha256=checkpoint.sha256,
            settings=settings,
            regions=extract.regions,
            min_regions=min(extract.min_regions, extract.regions),
            min_confidence=extract.min_confidence,
            # Every config of the Visual Genome port disables RES5HALVE; one omits CAFFE_MAXPOOL.
            saved_anchors=not (settings.res5_halves or settings.caffe_pooling),
        )
        return cls(identity, checkpoint, hardware)

    @classmethod
    def from_identity(
        cls, identity: DetectorIdentity, hardware: Hardware, weights: str | None
    ) -> Self:
        if not weights and (identity.weights is None or is_local_weights(identity.weights)):
            raise UserError(
                "The model's detector weights are a local file whose SHA-256 starts with "
                f"{identity.sha256[:12]}. Pass that file with --extractor."
            )
        checkpoint = load_checkpoint(weights or identity.weights or "")
        require_same_weights(checkpoint.sha256, identity.sha256, checkpoint.name)
        return cls(identity, checkpoint, hardware)

    def __init__(self, identity: DetectorIdentity, checkpoint: Checkpoint, hardware: Hardware):
        self.identity, self.hardware = identity.model_dump(mode="json"), hardware
        self._settings = settings = identity.settings
        self._selector = RegionSelector(
            identity.min_regions, identity.regions, identity.min_confidence
        )
        device, model = hardware.device, build_detector(settings, checkpoint)
        # The Visual Genome port loads its anchors from the checkpoint; stock detectron2 does not.
        saved_anchors = find_saved_anchors(model, checkpoint)
        if saved_anchors is None:
            self.identity.pop("saved_anchors", None)
        elif identity.saved_anchors or settings.caffe_pooling:
            (anchors,) = model.proposal_generator.anchor_generator.cell_anchors
            anchors.copy_(saved_anchors)
        self._pixel_mean, self._pixel_std = model.pixel_mean.to(device), model.pixel_std.to(device)
        self._backbone = build_fused_backbone(model.backbone, settings.caffe_pooling, device)
        self._rpn = model.proposal_generator.to(device)
        rpn_conv = self._rpn.rpn_head.conv
        rpn_layers = rpn_conv if isinstance(rpn_conv, torch.nn.Sequential) else [rpn_conv]
        self._rpn.rpn_head.conv = torch.nn.Sequential(
            *(FusedConv2d(layer, device, torch.float32) for layer in rpn_layers)
        )
        res5 = model.roi_heads.res5
        self._box_head = BoxHead(res5, settings, device, torch.float32)
        self._low_precision_head = None
        # The low-precision pass only prunes proposals, so it saves time only if most are discarded.
        if hardware.dtype != torch.float32 and settings.proposals >= 4 * identity.regions:
            self._low_precision_head = BoxHead(res5, settings, device, hardware.dtype)
        self._classifier = model.roi_heads.box_predictor.cls_score.to(device)
        self.feature_width = self._classifier.in_features

    def _resize_image(self, image: Image.Image) -> Image.Image:
        if self.identity["weights"] == DEMO_WEIGHTS and image.size != SCENE_SIZE:
            raise UserError(f"The image is {image.width} x {image.height}, but {DEMO_INPUT_ERROR}")
        input_size = compute_input_size(image.size, self._settings)
        return image.resize(input_size, Image.Resampling.BILINEAR)

    def _compute_regions(self, pixels: Tensor, original_sizes: list[ImageSize]) -> list[Regions]:
        with disable_tf32(self.hardware.device):
            return self._detect_regions(pixels, original_sizes)

    def _detect_regions(self, pixels: Tensor, original_sizes: list[ImageSize]) -> list[Regions]:
        if self._settings.colours == "BGR":
            pixels = pixels.flip(1)
        pixels = (pixels - self._pixel_mean) / self._pixel_std
        batch_res4 = self._backbone(pixels.contiguous(memory_format=torch.channels_last))
        height, width = pixels.shape[2:]
        full_image_box = pixels.new_tensor([[0, 0, width, height]])
        batch_regions = []
        for res4, original_size in zip(batch_res4.split(1), original_sizes, strict=True):
            (proposals,), _ = self._rpn(ImageList(res4, [(height, width)]), {"res4": res4})
            boxes = proposals.proposal_boxes.tensor if len(proposals) else full_image_box
            batch_regions.append(self._select_regions(res4, boxes, (width, height), original_size))
        return batch_regions

    def _select_regions(
        self, res4: Tensor, boxes: Tensor, input_size: ImageSize, original_size: ImageSize
    ) -> Regions:
        compute_features = self._box_head.bind_feature_map(res4)
        if self._low_precision_head is None:
            features = compute_features(boxes)
            selection = self._selector.select_boxes(boxes.cpu(), self._compute_scores(features))
        else:
            features = self._low_precision_head.bind_feature_map(res4)(boxes)

            def compute_exact_scores(indices: Tensor) -> Tensor:
                features[indices] = compute_features(boxes[indices])
                return self._compute_scores(features[indices])

            selection = self._selector.select_from_estimates(
                boxes.cpu(), self._compute_scores(features), compute_exact_scores
            )
        scaled_boxes = boxes.cpu()[selection.indices].double() * torch.tensor(original_size * 2)
        return Regions(
            features[selection.indices].half().cpu().numpy(),
            (scaled_boxes / torch.tensor(input_size * 2)).float().numpy(),
            selection.confidences.numpy(),
            selection.classes.int().numpy(),
            original_size,
        )

    def _compute_scores(self, features: Tensor) -> Tensor:
        """Return class probabilities, excluding the background class (the last logit)."""
        return F.softmax(self._classifier(features), dim=1)[:, :-1].nan_to_num().cpu()


def compute_input_size(size: ImageSize, settings: DetectorSettings) -> ImageSize:
    """Return the output size of detectron2's `ResizeShortestEdge`, with the same rounding."""
    sides = [float(side) for side in size]
    if settings.short_side:
        short_side, scale = settings.short_side, settings.short_side / min(size)
        sides = [short_side if side == min(size) else scale * side for side in size]
        if max(sides) > settings.long_side:
            sides = [side * (settings.long_side / max(sides)) for side in sides]
    width, height = (max(int(side + 0.5), _MIN_SIDE_PIXELS) for side in sides)
    return width, height
