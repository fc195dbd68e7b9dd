import pickle
import random
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

pytest.importorskip("detectron2")

from benchmarks.detector_weights import ZOO_MODEL, write_config
from refinecap.errors import UserError
from refinecap.params import ExtractParams
from refinecap.regions.detector.checkpoints import load_checkpoint
from refinecap.regions.detector.compat import PathManager, patch_imports
from refinecap.regions.detector.settings import DetectorSettings, read_settings
from refinecap.regions.inputs import list_external_files

with patch_imports():
    from detectron2 import model_zoo


def create_detector_params(weights="w.pkl", config=None):
    return ExtractParams(source="detector", weights=weights, config=config)


@pytest.mark.parametrize("name", [ZOO_MODEL, "PascalVOC-Detection/faster_rcnn_R_50_C4.yaml"])
def test_zoo_settings_match_detectron2_config(name):
    settings = read_settings(create_detector_params(name.removesuffix(".yaml")))
    actual_config, expected_config = settings.to_config(), model_zoo.get_config(name)
    for field in list(DetectorSettings.model_fields.values())[:-2]:
        actual, expected = actual_config, expected_config
        for key in field.alias.split("."):
            actual, expected = actual[key], expected[key]
        assert np.array_equal(actual, expected), field.alias
    Path("dumped.yaml").write_text(expected_config.dump())
    assert read_settings(create_detector_params(config="dumped.yaml")) == settings


def test_visual_genome_settings_match_port_config():
    port_overrides = {
        "MODEL.CAFFE_MAXPOOL": True,
        "MODEL.PIXEL_MEAN": [102.9801, 115.9465, 122.7717],
        "MODEL.PROPOSAL_GENERATOR.HID_CHANNELS": 512,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[64, 128, 256, 512]],
        "MODEL.ROI_HEADS.NUM_CLASSES": 1600,
        "MODEL.ROI_BOX_HEAD.RES5HALVE": False,
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIPool",
        "MODEL.RPN.POST_NMS_TOPK_TEST": 300,
        "INPUT.MIN_SIZE_TEST": 600,
        "INPUT.MAX_SIZE_TEST": 1000,
    }
    write_config(Path("port.yaml"), port_overrides)
    builtin_settings = read_settings(create_detector_params(config="visual-genome"))
    assert builtin_settings == read_settings(create_detector_params(config="port.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MODEL: {ROI_HEADS: {NAME: StandardROIHeads}}", "expected Res5ROIHeads"),
        ("MODEL: {RESNETS: {DEPHT: 101}}", "has no MODEL.RESNETS.DEPHT"),
        ("MODEL: {RESNETS: {DEPTH: 18}}", "MODEL.RESNETS.DEPTH"),
        ("MODEL: !!python/object/apply:os.mkdir [executed]", "plain YAML"),
        ("import os; os.mkdir('executed')", "not a detectron2 config"),
        ("_BASE_: custom.yaml", "inherits from itself"),
        ("_BASE_: absent.yaml", "absent.yaml"),
        ("model: {}", "no MODEL section"),
    ],
)
def test_invalid_config_is_rejected(text, message):
    Path("custom.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_settings(create_detector_params(config="custom.yaml"))
    assert not Path("executed").exists()


def test_fuzzed_config_value_is_parsed_or_reported_by_key():
    generator = random.Random(0)
    values = [None, True, -1, 0, 7, 1e99, "text", "(1, 2", "{[]: 1}", [], [[]], [1, 2, 3], {"A": 1}]
    for _ in range(150):
        key = generator.choice([field.alias for field in DetectorSettings.model_fields.values()])
        write_config(Path("custom.yaml"), {key: generator.choice(values)})
        try:
            assert isinstance(
                read_settings(create_detector_params(config="custom.yaml")), DetectorSettings
            )
        except UserError as error:
            assert key in str(error)


@pytest.mark.parametrize(
    ("extract", "message"),
    [
        (create_detector_params(), "extract.config is required"),
        (create_detector_params("demo", "visual-genome"), "weights is demo"),
        (create_detector_params("COCO-Detection/faster_rcnn_R_50_FPN_1x"), "C4"),
    ],
)
def test_invalid_weights_and_config_combination_is_rejected(extract, message):
    with pytest.raises(UserError, match=message):
        read_settings(extract)


def test_external_files_are_local_weights_and_configs(tmp_path):
    assert (
        list_external_files(create_detector_params("demo"))
        == list_external_files(create_detector_params(ZOO_MODEL))
        == []
    )
    assert list_external_files(create_detector_params("hf://a/b/w.pkl", "visual-genome")) == []
    with pytest.raises(UserError, match=r"extract\.weights is w\.pkl, but there is no file"):
        list_external_files(create_detector_params())
    for name, text in {
        "w.pkl": "",
        "custom.yaml": "_BASE_: base.yaml",
        "base.yaml": "A: 1",
    }.items():
        Path(name).write_text(text)
    files = list_external_files(create_detector_params(config="custom.yaml"))
    assert files == [tmp_path / name for name in ("w.pkl", "custom.yaml", "base.yaml")]


@pytest.mark.parametrize(
    ("weights", "expected_request"),
    [
        (ZOO_MODEL, (model_zoo.get_checkpoint_url(ZOO_MODEL),)),
        ("hf://a/b", ("a/b", "model.safetensors", None)),
        ("huggingface.co/a/b/c/w.pkl", ("a/b", "c/w.pkl", None)),
        ("https://huggingface.co/a/b/resolve/v1/w.pkl?download=true", ("a/b", "w.pkl", "v1")),
    ],
)
def test_weights_reference_resolves_to_expected_download(monkeypatch, weights, expected_request):
    Path("downloaded.pkl").write_bytes(pickle.dumps({"model": {"w": np.ones(2)}}))
    requests = []

    def record_download(*arguments, **options):
        requests.append((*arguments, options["revision"]) if options else arguments)
        return "downloaded.pkl"

    monkeypatch.setattr(PathManager, "get_local_path", record_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", record_download)
    assert load_checkpoint(weights).state_dict["w"].tolist() == [1, 1]
    assert requests == [expected_request]
