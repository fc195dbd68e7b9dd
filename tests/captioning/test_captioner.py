import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from click.testing import CliRunner
from PIL import Image

from refinecap import Captioner
from refinecap.captioning.options import CaptionOptions
from refinecap.cli import main
from refinecap.decoding.strategies import BeamSearch
from refinecap.errors import UserError
from refinecap.model.network import ModelDimensions, RefineCap
from refinecap.model.storage import Model
from refinecap.params import DecodeParams, ExtractParams, ModelParams
from refinecap.regions.loading import open_extractor
from refinecap.text.vocabulary import END
from tests import toys

EXTRACT = {"source": "grid", "backbone": "resnet18.a1_in1k", "image_size": 64, "regions": 5}


@pytest.fixture(scope="module")
def extractor():
    return open_extractor(ExtractParams(**EXTRACT), toys.CPU)


@pytest.fixture(scope="module")
def directory(extractor, tmp_path_factory):
    """Three images, a model for their extractor, and a copy marked as using imported features."""
    directory = tmp_path_factory.mktemp("captioning")
    (directory / "images/inner").mkdir(parents=True)
    for seed, name in enumerate(("a.png", "b.PNG", "inner/c.png")):
        blocks = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((80, 60)).save(directory / "images" / name)
    torch.manual_seed(0)
    sizes = ModelDimensions(5, extractor.feature_width, 6)
    network = RefineCap(ModelParams(**toys.ARCHITECTURE), sizes, toys.build_vocabulary())
    network.output.bias.data[END] += 1  # so that lengths vary
    model = Model(network, extractor.identity, DecodeParams(beam=3, length_penalty=1.0))
    model.save(directory / "model")
    replace(model, extractor={"source": "file"}).save(directory / "imported")
    (directory / "extract.yaml").write_text(yaml.safe_dump({"extract": EXTRACT}))
    return directory


@pytest.fixture(scope="module")
def captioner(directory):
    return Captioner.load(directory / "model", precision="fp32")


@pytest.fixture
def run_cli(directory, monkeypatch):
    monkeypatch.chdir(directory)
    return lambda *arguments: CliRunner().invoke(main, ["caption", "--precision=fp32", *arguments])


def test_all_input_types_give_same_description(captioner, extractor, directory):
    path = directory / "images/a.png"
    image = Image.open(path)
    (regions,) = extractor.extract_regions([path])
    padded = np.concatenate([regions.features, np.zeros((2, extractor.feature_width))])
    inputs = [path, str(path), image, np.asarray(image), regions.features, torch.tensor(padded)]
    (single,), batched = captioner.describe(path), captioner.describe(inputs)
    assert [description.caption for description in batched] == [single.caption] * 6
    for description in batched:
        assert [c.confidence for c in description.concepts] == pytest.approx(
            [c.confidence for c in single.concepts], abs=1e-3
        )
    for concept in single.concepts:
        assert concept.box == pytest.approx(regions.boxes[concept.region].tolist(), abs=0.1)
    assert captioner.caption(np.stack([regions.features] * 2)) == [single.caption] * 2
    assert captioner.caption(np.stack([np.asarray(image)] * 2)) == [single.caption] * 2
    assert captioner.caption([]) == []


def test_decoding_defaults_to_validation_settings(captioner, directory):
    image_path = directory / "images/a.png"
    assert captioner.describe(image_path) == captioner.describe(
        image_path, beam=3, length_penalty=1.0
    )
    decode_params = Model.load(directory / "model").decoding
    assert CaptionOptions().build_decoding_strategy(decode_params) == BeamSearch(3, 1.0)
    assert CaptionOptions(length_penalty=0, n_best=4).build_decoding_strategy(
        decode_params
    ) == BeamSearch(4, 0, n_best=4)


def test_n_best_is_sorted_and_sampling_is_seeded(captioner, directory):
    image_path = directory / "images/a.png"
    (best,) = captioner.describe(image_path, n_best=4, length_penalty=0)
    scores = [candidate.log_probability for candidate in best.candidates]
    assert len({c.caption for c in best.candidates}) == 4 and scores == sorted(scores, reverse=True)
    first, repeated, other = (
        captioner.caption([image_path] * 4, top_p=0.9, seed=s) for s in (1, 1, 2)
    )
    assert first == repeated != other and len(set(first)) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 0}, "beam"),
        ({"baem": 2}, "baem"),
        ({"temperature": 0}, "temperature"),
        ({"beam": 2, "n_best": 3}, "beam of 3"),
        ({"beam": 2, "top_k": 3}, "one or the other"),
    ],
)
def test_invalid_option_error_names_option(captioner, options, message):
    with pytest.raises(UserError, match=message):
        captioner.caption([], **options)


@pytest.mark.parametrize(
    "features",
    [np.ones((5, 100)), np.full((5, 512), np.nan), np.zeros((5, 512)), np.ones((3, 512, 512))],
)
def test_invalid_features_are_rejected(captioner, features):
    with pytest.raises(UserError, match="features"):
        captioner.caption(features)


def test_unreadable_images_are_reported_and_skipped(run_cli, captioner, directory):
    (directory / "truncated.png").write_bytes((directory / "images/a.png").read_bytes()[:200])
    result = run_cli("model", "truncated.png", "images", "missing.jpg", "--json")
    assert result.exit_code == 1
    assert "truncated.png" in result.stderr and "missing.jpg" in result.stderr
    records = json.loads(result.stdout)
    names = [record["image"] for record in records]
    assert names == ["images/a.png", "images/b.PNG", "images/inner/c.png"]
    assert [record["caption"] for record in records] == captioner.caption(names)
    assert len(records[0]["concepts"]) == 5


def test_imported_feature_model_requires_extractor(run_cli):
    without_extractor = run_cli("imported", "images")
    assert without_extractor.exit_code == 1 and "--extractor" in without_extractor.stderr
    with_extractor = run_cli("imported", "images", "--extractor", "extract.yaml")
    assert with_extractor.stdout == run_cli("model", "images").stdout != ""


def test_ensemble_of_duplicates_matches_model_and_rejects_other_extractor(run_cli):
    assert (
        run_cli("model", "images", "--ensemble", "model").stdout
        == run_cli("model", "images").stdout
    )
    assert "another extractor" in run_cli("model", "images", "--ensemble", "imported").stderr


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda b: b[:-40], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda _: b"<html>404"],
)
def test_corrupt_model_error_names_file(run_cli, directory, corrupt_bytes):
    (directory / "corrupt").write_bytes(corrupt_bytes((directory / "model").read_bytes()))
    result = run_cli("corrupt", "images")
    assert result.exit_code == 1 and "Cannot read corrupt as a model file" in result.stderr


def test_captioning_features_needs_no_vision_or_nlp_library(directory):
    code = (
        "import sys, numpy; sys.modules.update(detectron2=None, timm=None, spacy=None, dvc=None);"
        "from refinecap import Captioner;"
        "print(Captioner.load(sys.argv[1]).caption(numpy.ones((3, 512)))[0])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, str(directory / "imported")]
    assert subprocess.check_output(command, env=environment, text=True).startswith("w")
