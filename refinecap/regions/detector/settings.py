"""The detectron2 config values that affect a C4 detector's regions, as a validated model."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from refinecap.errors import UserError
from refinecap.params import ExtractParams, PositiveReal, Real, Section
from refinecap.regions.detector.compat import ZOO_CONFIG_DIRECTORY, CfgNode, get_cfg
from refinecap.regions.inputs import (
    DEMO_WEIGHTS,
    VISUAL_GENOME_CONFIG,
    parse_zoo_name,
    read_config_chain,
    resolve_local_file,
)

SmallCount = Annotated[int, Field(ge=1, le=64)]
LargeCount = Annotated[int, Field(ge=1, le=100_000)]
ChannelCount = Annotated[int, Field(ge=1, le=2048)]
PixelLength = Annotated[int, Field(ge=0, le=4096)]
AnchorScales = Annotated[tuple[PositiveReal, ...], Field(min_length=1, max_length=32)]


class DetectorSettings(Section):
    """Defaults match detectron2's Base-RCNN-C4.yaml. Aliases are detectron2's config keys.

    Field names are stored in feature and model files, so renaming one breaks those files.
    """

    model_config = ConfigDict(validate_by_name=True)

    colours: Literal["BGR", "RGB"] = Field("BGR", alias="INPUT.FORMAT")
    short_side: PixelLength = Field(800, alias="INPUT.MIN_SIZE_TEST")
    long_side: PixelLength = Field(1333, alias="INPUT.MAX_SIZE_TEST")
    mean: tuple[Real, Real, Real] = Field((103.53, 116.28, 123.675), alias="MODEL.PIXEL_MEAN")
    deviation: tuple[PositiveReal, PositiveReal, PositiveReal] = Field(
        (1.0, 1.0, 1.0), alias="MODEL.PIXEL_STD"
    )
    depth: Literal[50, 101, 152] = Field(50, alias="MODEL.RESNETS.DEPTH")
    groups: SmallCount = Field(1, alias="MODEL.RESNETS.NUM_GROUPS")
    group_width: ChannelCount = Field(64, alias="MODEL.RESNETS.WIDTH_PER_GROUP")
    stem_width: ChannelCount = Field(64, alias="MODEL.RESNETS.STEM_OUT_CHANNELS")
    res2_width: ChannelCount = Field(256, alias="MODEL.RESNETS.RES2_OUT_CHANNELS")
    stride_in_1x1: bool = Field(True, alias="MODEL.RESNETS.STRIDE_IN_1X1")
    anchor_sizes: tuple[AnchorScales] = Field(
        ((32.0, 64.0, 128.0, 256.0, 512.0),), alias="MODEL.ANCHOR_GENERATOR.SIZES"
    )
    anchor_ratios: tuple[AnchorScales] = Field(
        ((0.5, 1.0, 2.0),), alias="MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"
    )
    anchor_offset: Real = Field(0.0, ge=0, lt=1, alias="MODEL.ANCHOR_GENERATOR.OFFSET")
    rpn_widths: tuple[ChannelCount | Literal[-1], ...] = Field(
        (-1,), min_length=1, max_length=8, alias="MODEL.RPN.CONV_DIMS"
    )
    rpn_scales: tuple[PositiveReal, PositiveReal, PositiveReal, PositiveReal] = Field(
        (1.0, 1.0, 1.0, 1.0), alias="MODEL.RPN.BBOX_REG_WEIGHTS"
    )
    anchors_kept: LargeCount = Field(6000, alias="MODEL.RPN.PRE_NMS_TOPK_TEST")
    proposals: LargeCount = Field(1000, alias="MODEL.RPN.POST_NMS_TOPK_TEST")
    proposal_overlap: PositiveReal = Field(0.7, alias="MODEL.RPN.NMS_THRESH")
    smallest_proposal: PixelLength = Field(0, alias="MODEL.PROPOSAL_GENERATOR.MIN_SIZE")
    pooler: Literal["ROIAlign", "ROIAlignV2", "ROIPool"] = Field(
        "ROIAlignV2", alias="MODEL.ROI_BOX_HEAD.POOLER_TYPE"
    )
    bins: SmallCount = Field(14, alias="MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION")
    samples: SmallCount | Literal[0] = Field(0, alias="MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO")
    classes: LargeCount = Field(80, alias="MODEL.ROI_HEADS.NUM_CLASSES")
    # The two architecture changes of the Visual Genome model. The aliases are its port's keys.
    caffe_pooling: bool = Field(False, alias="MODEL.CAFFE_MAXPOOL")
    res5_halves: bool = Field(True, alias="MODEL.ROI_BOX_HEAD.RES5HALVE")

    def to_config(self) -> CfgNode:
        """Omits `caffe_pooling` and `res5_halves`, for which stock detectron2 has no keys."""
        config = get_cfg()
        config.MODEL.DEVICE = "cpu"
        stock_values = self.model_dump(
            mode="json", by_alias=True, exclude={"caffe_pooling", "res5_halves"}
        )
        config.merge_from_list([part for item in stock_values.items() for part in item])
        return config


_VISUAL_GENOME_VALUES = {
    "depth": 101,
    "classes": 1600,
    "mean": (102.9801, 115.9465, 122.7717),
    "anchor_sizes": [[64, 128, 256, 512]],
    "pooler": "ROIPool",
    "short_side": 600,
    "long_side": 1000,
    "proposals": 300,
    "rpn_widths": [512],
    "caffe_pooling": True,
    "res5_halves": False,
}
_DEMO_VALUES = {
    "colours": "RGB",
    "short_side": 0,  # no resizing
    "mean": (123.675, 116.28, 103.53),
    "deviation": (58.395, 57.12, 57.375),
    "stride_in_1x1": False,
    "anchor_sizes": [[28, 48]],
    "anchor_ratios": [[1]],
    "anchor_offset": 0.5,
    "rpn_widths": [64],
    "proposals": 10,
    "proposal_overlap": 0.3,  # else a poorly localised box can suppress a better one in class NMS
    "bins": 4,
    "classes": 8,
}
VISUAL_GENOME_SETTINGS = DetectorSettings.model_validate(_VISUAL_GENOME_VALUES)
DEMO_SETTINGS = DetectorSettings.model_validate(_DEMO_VALUES)

# Any other value for one of these keys selects an unsupported architecture.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN",),
    "MODEL.BACKBONE.NAME": ("build_resnet_backbone",),
    "MODEL.RESNETS.NORM": ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN"),
    "MODEL.RESNETS.OUT_FEATURES": (["res4"],),
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE": ([False] * 4,),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.RPN.HEAD_NAME": ("StandardRPNHead",),
    "MODEL.RPN.IN_FEATURES": (["res4"],),
    "MODEL.ROI_HEADS.NAME": ("Res5ROIHeads",),
    "MODEL.ROI_HEADS.IN_FEATURES": (["res4"],),
}
_IGNORED_KEYS = {"MODEL.ROI_BOX_HEAD.ATTR", "MODEL.ROI_BOX_HEAD.NUM_ATTRS"}


def read_settings(extract: ExtractParams) -> DetectorSettings:
    if extract.weights == DEMO_WEIGHTS:
        if extract.config:
            raise UserError(
                f"extract.config is {extract.config}, but extract.weights is demo. Set "
                "extract.weights to the matching weights, or extract.config to null."
            )
        return DEMO_SETTINGS
    name = extract.config or parse_zoo_name(extract.weights)
    if not name:
        raise UserError(
            f"extract.config is required for {extract.weights}. Set it to {VISUAL_GENOME_CONFIG}, "
            "a detectron2 model zoo name, or the path of a YAML config."
        )
    if name == VISUAL_GENOME_CONFIG:
        return VISUAL_GENOME_SETTINGS
    if zoo_name := parse_zoo_name(name):
        path = ZOO_CONFIG_DIRECTORY / zoo_name
        if "rcnn" not in zoo_name or "_C4" not in zoo_name or not path.is_file():
            raise UserError(
                f"{name} is not a C4 detector in detectron2's model zoo. Specify one, such as "
                "COCO-Detection/faster_rcnn_R_101_C4_3x."
            )
        return _read_settings_file(path)
    return _read_settings_file(resolve_local_file("extract.config", name))


def _read_settings_file(path: Path) -> DetectorSettings:
    values: dict[str, Any] = {}
    for config in reversed(read_config_chain(path).values()):
        values.update(_flatten_config(config))
    if channels := values.pop("MODEL.PROPOSAL_GENERATOR.HID_CHANNELS", None):  # Visual Genome key
        values["MODEL.RPN.CONV_DIMS"] = [channels]
    setting_keys = {field.alias for field in DetectorSettings.model_fields.values()}
    known_keys = setting_keys | _IGNORED_KEYS | set(dict(_flatten_config(get_cfg())))
    errors = [
        f"{key} is {values[key]}, expected {allowed[0]}"
        for key, allowed in _SUPPORTED_VALUES.items()
        if values.get(key, allowed[0]) not in allowed
    ]
    errors += [
        f"stock detectron2 has no {key}"
        for key in values
        if key.startswith("MODEL.") and key not in known_keys
    ]
    if not any(key.startswith("MODEL.") for key in values):
        errors.append("it has no MODEL section")
    try:
        settings = DetectorSettings.model_validate(
            {key: value for key, value in values.items() if key in setting_keys}
        )
    except ValidationError as error:
        errors += [f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors()]
    if errors:
        raise UserError(
            f"extract.config: {path} must describe a ResNet C4 detector, but {'; '.join(errors)}."
        )
    return settings


def _flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten_config(value, f"{prefix}{key}.")
            continue
        if isinstance(value, str):  # detectron2 configs store tuples as strings
            with suppress(ValueError, SyntaxError, TypeError):
                value = ast.literal_eval(value)
        yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
