import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("detectron2")

from torchvision.ops import box_iou

from benchmarks.detector_weights import generate_image, write_config, write_seeded_weights
from refinecap.datasets.demo.scenes import SHAPES, make_scene
from refinecap.datasets.images import load_image
from refinecap.errors import UserError
from refinecap.hardware import Hardware
from refinecap.params import ExtractParams
from refinecap.regions.detector import layers
from refinecap.regions.detector.checkpoints import DEMO_HEADS_PATH
from refinecap.regions.detector.extractor import compute_input_size
from refinecap.regions.detector.settings import DetectorSettings
from refinecap.regions.loading import open_extractor, reopen_extractor
from tests.regions.conftest import BF16, FP32, requires_bfloat16
from tests.regions.detector import reference

SMALL_INPUT_OVERRIDES = {
    "INPUT.MIN_SIZE_TEST": 128,
    "INPUT.MAX_SIZE_TEST": 200,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 32,
}
SMALL_MODEL_OVERRIDES = SMALL_INPUT_OVERRIDES | {
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 100,
}
VISUAL_GENOME_OVERRIDES = SMALL_MODEL_OVERRIDES | {
    "MODEL.CAFFE_MAXPOOL": True,
    "MODEL.ROI_BOX_HEAD.RES5HALVE": False,
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIPool",
    "MODEL.RPN.CONV_DIMS": [48],
}
IMAGES = [
    generate_image(size, seed) for seed, size in enumerate([(320, 240), (211, 400), (320, 240)])
]


class SeededDetector:
    """Writes seeded weights to `directory`. Provides their `ExtractParams` and a stock model."""

    def __init__(self, directory, overrides):
        config_path = write_config(directory / "config.yaml", overrides)
        self.config = reference.load_stock_config(config_path)
        self.weights_path = write_seeded_weights(directory / "weights.pkl", self.config)
        self.model = reference.load_stock_model(self.config, self.weights_path)
        self.extract = ExtractParams(
            source="detector",
            weights=str(self.weights_path),
            config=str(config_path),
            regions=8,
            min_regions=4,
        )

    def create_extractor(self, hardware=FP32, **overrides):
        return open_extractor(self.extract.model_copy(update=overrides), hardware)

    def assert_matches_stock(self, images, *results):
        for image, *image_results in zip(images, *results, strict=True):
            features, boxes, confidences, classes = reference.compute_stock_regions(
                self.model, self.config, image, self.extract
            )
            for regions in image_results:
                np.testing.assert_allclose(regions.boxes, boxes, atol=0.02)
                np.testing.assert_allclose(regions.features, features, rtol=1e-3, atol=2e-4)
                np.testing.assert_allclose(regions.confidences, confidences, atol=1e-3)
                assert regions.classes.tolist() == classes.tolist()
                assert regions.size == image.size


@pytest.fixture(scope="module")
def small_detector(tmp_path_factory):
    return SeededDetector(tmp_path_factory.mktemp("detector"), SMALL_MODEL_OVERRIDES)


def are_regions_equal(first, second):
    field_names = ("features", "boxes", "confidences", "classes")
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in field_names)


def test_resnet_101_matches_stock_detectron2_on_coco_images(public_data_directory, tmp_path):
    files = sorted((public_data_directory / "coco-photos").rglob("*.jpg"))[:12]
    image_by_size = {image.size: image for image in map(load_image, files)}
    images = list(image_by_size.values())[:3]
    detector = SeededDetector(tmp_path, SMALL_INPUT_OVERRIDES)
    hardware_options = [FP32, BF16] if torch.cpu._is_avx512_bf16_supported() else [FP32]
    detector.assert_matches_stock(
        images,
        *(
            detector.create_extractor(hardware).extract_regions(images)
            for hardware in hardware_options
        ),
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"MODEL.RESNETS.STRIDE_IN_1X1": False, "MODEL.RESNETS.NUM_GROUPS": 2},
        {"MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign", "MODEL.RPN.CONV_DIMS": [32, -1]},
        {"MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7, "INPUT.FORMAT": "RGB"},
    ],
)
def test_custom_c4_config_matches_stock_detectron2(tmp_path, overrides):
    detector = SeededDetector(tmp_path, SMALL_MODEL_OVERRIDES | overrides)
    detector.assert_matches_stock(
        IMAGES[:2], detector.create_extractor().extract_regions(IMAGES[:2])
    )


def test_layers_without_onednn_match_stock_detectron2(small_detector, monkeypatch):
    monkeypatch.setattr(layers, "_has_onednn", lambda device: False)
    small_detector.assert_matches_stock(
        IMAGES[:2], small_detector.create_extractor().extract_regions(IMAGES[:2])
    )


@requires_bfloat16
def test_bfloat16_pruning_matches_stock_detectron2(small_detector):
    small_detector.assert_matches_stock(
        IMAGES, small_detector.create_extractor(BF16).extract_regions(IMAGES)
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_matches_stock_detectron2(small_detector):
    gpu = Hardware(torch.device("cuda"), torch.bfloat16)
    small_detector.assert_matches_stock(
        IMAGES, small_detector.create_extractor(gpu).extract_regions(IMAGES)
    )


@pytest.mark.parametrize(
    "omitted_patch", [None, reference.apply_caffe_pooling, reference.dilate_res5]
)
def test_visual_genome_uses_caffe_pooling_and_dilated_res5(tmp_path, omitted_patch):
    detector = SeededDetector(
        tmp_path, VISUAL_GENOME_OVERRIDES | {"MODEL.RPN.POST_NMS_TOPK_TEST": 30}
    )
    for apply_patch in {reference.apply_caffe_pooling, reference.dilate_res5} - {omitted_patch}:
        apply_patch(detector.model)
    results = list(detector.create_extractor().extract_regions(IMAGES[:2]))
    if omitted_patch is None:
        detector.assert_matches_stock(IMAGES[:2], results)
    else:
        with pytest.raises(AssertionError):
            detector.assert_matches_stock(IMAGES[:2], results)


@pytest.mark.parametrize("caffe_pooling", [True, False, None])
def test_only_visual_genome_configs_use_saved_anchors(tmp_path, caffe_pooling):
    is_port = caffe_pooling is not None
    port_overrides = VISUAL_GENOME_OVERRIDES | {"MODEL.CAFFE_MAXPOOL": caffe_pooling}
    overrides = port_overrides if is_port else SMALL_MODEL_OVERRIDES
    detector = SeededDetector(tmp_path, overrides | {"MODEL.RPN.POST_NMS_TOPK_TEST": 30})
    if is_port:
        reference.dilate_res5(detector.model)
    if caffe_pooling:
        reference.apply_caffe_pooling(detector.model)
    (anchors,) = detector.model.proposal_generator.anchor_generator.cell_anchors
    content = pickle.loads(detector.weights_path.read_bytes())
    content["model"]["proposal_generator.anchor_generator.cell_anchors.0"] = anchors.numpy() + 7.5
    detector.weights_path.write_bytes(pickle.dumps(content))
    extractor = detector.create_extractor()
    assert ("saved_anchors" in extractor.identity) == (caffe_pooling is False)
    if caffe_pooling is False:  # a model of the first release keeps the config's anchors
        identity = {k: v for k, v in extractor.identity.items() if k != "saved_anchors"}
        reopened = reopen_extractor(identity, FP32, str(detector.weights_path))
        detector.assert_matches_stock(IMAGES[:1], reopened.extract_regions(IMAGES[:1]))
    anchors += 7.5 * is_port
    detector.assert_matches_stock(IMAGES[:1], extractor.extract_regions(IMAGES[:1]))


def test_tf32_is_disabled_on_cuda_and_restored_after_an_error(small_detector):
    def raise_precision(_):
        raise RuntimeError(torch.backends.cudnn.conv.fp32_precision)

    extractor = small_detector.create_extractor()
    extractor.hardware = Hardware(torch.device("cuda"), torch.float32)
    extractor._backbone = raise_precision
    with pytest.raises(RuntimeError, match="ieee"):
        extractor._compute_regions(torch.zeros(1, 3, 32, 32), [(32, 32)])
    assert torch.backends.cudnn.allow_tf32


def test_regions_are_independent_of_batching(small_detector):
    extractor = small_detector.create_extractor()
    images = [IMAGES[0], IMAGES[2], IMAGES[1], IMAGES[2]]
    unbatched = [next(extractor.extract_regions([image], num_workers=0)) for image in images]
    assert all(map(are_regions_equal, unbatched, extractor.extract_regions(images), strict=False))
    extractor.batch_size = 4
    assert all(map(are_regions_equal, unbatched, extractor.extract_regions(images), strict=False))


@pytest.mark.parametrize(("min_confidence", "expected_count"), [(0.0, 8), (0.999999, 4)])
def test_blank_and_noise_images_respect_region_limits(
    small_detector, min_confidence, expected_count
):
    extractor = small_detector.create_extractor(min_confidence=min_confidence)
    noise = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    images = [Image.new("RGB", (120, 90), "white"), noise, Image.new("RGB", (1, 1))]
    for regions, repeated_regions in zip(
        extractor.extract_regions(images), extractor.extract_regions(images), strict=True
    ):
        assert len(regions.features) == expected_count
        assert (np.diff(regions.confidences) <= 0).all()
        assert (regions.boxes >= 0).all() and (regions.boxes <= regions.size * 2).all()
        assert are_regions_equal(regions, repeated_regions)
    assert len(next(extractor.extract_regions([Image.new("RGB", (5000, 1))])).features) >= 1


def test_input_size_matches_resize_shortest_edge():
    stock_resize = reference.ResizeShortestEdge([800, 800], 1333)
    for width, height in np.random.default_rng(0).integers(100, 3000, (2000, 2)).tolist():
        expected = stock_resize.get_transform(np.empty((height, width, 0)))
        actual = compute_input_size((width, height), DetectorSettings())
        assert actual == (expected.new_w, expected.new_h)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("roi_heads.res5.1.conv2.weight", None, "res5.1.conv2.weight is missing"),
        ("backbone.stem.conv1.norm.running_var", None, "running_var is missing"),
        (
            "roi_heads.box_predictor.cls_score.bias",
            np.zeros(5),
            r"bias has shape \[5\], expected \[81\]",
        ),
        ("backbone.res4.6.conv1.weight", np.zeros(1), "res4.6.conv1.weight is an unexpected key"),
        ("roi_heads.box_predictor.cls_score.bias", np.full(81, np.nan), "NaN"),
    ],
)
def test_invalid_state_dict_is_rejected(small_detector, tmp_path, name, value, message):
    arrays = pickle.loads(small_detector.weights_path.read_bytes())["model"] | {name: value}
    (tmp_path / "edited.pkl").write_bytes(pickle.dumps({"model": arrays}))
    with pytest.raises(UserError, match=message):
        small_detector.create_extractor(weights="edited.pkl")


def test_reopen_extractor_requires_matching_weights(small_detector, tmp_path):
    extractor = small_detector.create_extractor()
    identity = json.loads(json.dumps(extractor.identity))
    assert "/" not in json.dumps(identity)
    shutil.copy(small_detector.weights_path, "renamed.pkl")
    assert small_detector.create_extractor(weights="renamed.pkl").identity == identity
    assert small_detector.create_extractor(regions=9).identity != identity
    reopened = reopen_extractor(identity, FP32, "renamed.pkl")
    assert are_regions_equal(
        next(reopened.extract_regions(IMAGES[:1])), next(extractor.extract_regions(IMAGES[:1]))
    )
    # A local path in an identity is never opened.
    for weights in (None, str(small_detector.weights_path)):
        with pytest.raises(UserError, match="Pass that file"):
            reopen_extractor(identity | {"weights": weights}, FP32)
    write_seeded_weights(tmp_path / "other.pkl", small_detector.config, seed=1)
    with pytest.raises(UserError, match="differs from the weights that the model was trained with"):
        reopen_extractor(identity, FP32, "other.pkl")
    with pytest.raises(UserError, match=r"settings\._BASE_"):
        reopen_extractor(identity | {"settings": {"_BASE_": "config.py"}}, FP32)


def test_demo_detector_recalls_held_out_objects_and_rejects_other_images():
    extractor = open_extractor(ExtractParams(source="detector", regions=8, min_regions=6), FP32)
    scenes = [make_scene(2024, index) for index in range(50)]
    is_recalled, is_class_correct = [], []
    for scene, regions in zip(
        scenes, extractor.extract_regions(scene.image for scene in scenes), strict=True
    ):
        target_boxes = torch.tensor([scene_object.box for scene_object in scene.objects])
        ious, best_indices = box_iou(target_boxes, torch.tensor(regions.boxes)).max(1)
        is_recalled += (ious >= 0.5).tolist()
        shapes = [SHAPES[regions.classes[index]] for index in best_indices]
        is_class_correct += [
            shape == scene_object.shape
            for shape, scene_object in zip(shapes, scene.objects, strict=True)
        ]
    assert np.mean(is_recalled) >= 0.9
    assert np.mean(is_class_correct) >= 0.8
    assert DEMO_HEADS_PATH.stat().st_size <= 5e6
    reopened = reopen_extractor(json.loads(json.dumps(extractor.identity)), FP32)
    error, last_regions = reopened.extract_regions([IMAGES[0], scenes[-1].image])
    assert "presets/photos.yaml" in str(error)
    assert are_regions_equal(last_regions, regions)
