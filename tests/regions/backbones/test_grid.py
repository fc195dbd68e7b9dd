import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from benchmarks.detector_weights import generate_image
from refinecap.errors import UserError
from refinecap.params import ExtractParams
from refinecap.regions.backbones import grid
from refinecap.regions.backbones.grid import count_pyramid_levels
from refinecap.regions.loading import open_extractor, reopen_extractor
from tests.regions.conftest import BF16, FP32, requires_bfloat16

VIT_PARAMS = ExtractParams(backbone="vit_small_patch14_dinov2.lvd142m", image_size=84, regions=20)
RESNET_PARAMS = ExtractParams(backbone="timm/resnet50.a1_in1k", image_size=192, regions=14)
IMAGES = [generate_image((300 + 30 * index, 240), index) for index in range(3)]


def create_extractor(extract, hardware=FP32):
    extractor = open_extractor(extract, hardware)
    extractor.batch_size = 2
    return extractor


def test_pyramid_uses_only_complete_levels():
    assert [count_pyramid_levels(n) for n in (1, 4, 5, 13, 14, 29, 30)] == [1, 1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("extract", [VIT_PARAMS, RESNET_PARAMS])
def test_region_feature_is_mean_of_feature_map_within_box(extract):
    options = {"img_size": extract.image_size} if extract is VIT_PARAMS else {}
    model = timm.create_model(extract.backbone.removeprefix("timm/"), pretrained=True, **options)
    config = model.pretrained_cfg
    pixels = np.asarray(IMAGES[0].resize([extract.image_size] * 2, Image.Resampling.BICUBIC)) / 255
    pixels = torch.tensor((pixels - config["mean"]) / config["std"]).permute(2, 0, 1)[None].float()
    with torch.no_grad():
        output = model.eval().forward_features(pixels)[0]
    feature_map = output[1:].view(6, 6, -1) if extract is VIT_PARAMS else output.permute(1, 2, 0)
    (regions,) = create_extractor(extract).extract_regions(IMAGES[:1])
    assert len(regions.features) == 14
    for index, box in enumerate(regions.boxes):
        left, top, right, bottom = (box / (300, 240, 300, 240) * 6).round().astype(int)
        expected = feature_map[top:bottom, left:right].mean((0, 1))
        expected = output[0] if extract is VIT_PARAMS and index == 0 else expected
        np.testing.assert_allclose(regions.features[index], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("hardware", [FP32, pytest.param(BF16, marks=requires_bfloat16)])
def test_reopened_extractor_reproduces_batched_features_bitwise(hardware):
    extractor = create_extractor(VIT_PARAMS, hardware)
    batched_regions = list(extractor.extract_regions([*IMAGES[:2], "absent.jpg", IMAGES[2]]))
    assert "absent.jpg" in str(batched_regions.pop(2))
    reopened = reopen_extractor(json.loads(json.dumps(extractor.identity)), hardware)
    reopened.batch_size = 2
    for image, regions in zip(IMAGES, batched_regions, strict=True):
        assert np.array_equal(
            next(reopened.extract_regions([image], num_workers=0)).features, regions.features
        )


@requires_bfloat16
def test_bfloat16_features_are_close_to_float32():
    actual, expected = (
        next(create_extractor(VIT_PARAMS, hardware).extract_regions(IMAGES)).features.astype(float)
        for hardware in (BF16, FP32)
    )
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sha256": "0" * 64}, "differs from the weights"),
        ({"backbone": "local-dir:."}, "no such pretrained model"),
        ({"backbone": "resnet50.typo"}, "no such pretrained model"),
        ({"levels": 10**9}, "levels"),
        ({"source": "unknown"}, "Upgrade"),
        ({"source": "file"}, "--extractor"),
    ],
)
def test_invalid_identity_is_rejected(overrides, message):
    identity = {"source": "grid", "backbone": VIT_PARAMS.backbone, "image_size": 84, "levels": 3}
    with pytest.raises(UserError, match=message):
        reopen_extractor(identity | {"sha256": ""} | overrides, FP32)


def test_default_backbone_keeps_its_version_1_identity():
    expected_keys = {"source", "order", "backbone", "sha256", "image_size", "levels"}
    assert create_extractor(VIT_PARAMS).identity.keys() == expected_keys


def test_single_cell_feature_map_is_rejected():
    with pytest.raises(UserError, match=r"Increase extract\.image_size"):
        open_extractor(ExtractParams(backbone="resnet18.a1_in1k", image_size=32), FP32)


def test_version_1_model_keeps_its_features_where_the_feature_map_changed(tmp_path, monkeypatch):
    model, weights_path = timm.create_model("convnext_atto").eval(), tmp_path / "w.safetensors"
    safetensors.torch.save_file(model.state_dict(), weights_path)
    monkeypatch.setattr(grid, "_download_weights", lambda _: weights_path)
    extractor = create_extractor(ExtractParams(backbone="convnext_atto", image_size=64, regions=5))
    v1_identity = dict(extractor.identity)
    assert v1_identity.pop("feature_map_version") == 2
    image, config = IMAGES[0].resize((64, 64)), model.pretrained_cfg
    pixels = (np.asarray(image) / 255 - config["mean"]) / config["std"]
    with torch.no_grad():
        cells = model.forward_features(torch.tensor(pixels).permute(2, 0, 1)[None].float())
        normalized = model.forward_head(cells, pre_logits=True)
    for identity, expected in ((v1_identity, cells.mean((2, 3))), (extractor.identity, normalized)):
        (regions,) = reopen_extractor(identity, FP32).extract_regions([image])
        np.testing.assert_allclose(regions.features[:1], expected, rtol=2e-3, atol=1e-4)
