"""Backward compatibility with files in each format version. Never regenerate the sample files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from refinecap import Captioner
from refinecap.datasets.manifest import (
    CaptionedImage,
    ImageFile,
    ImageManifest,
    read_captions,
    read_images,
)
from refinecap.errors import UserError
from refinecap.model.storage import Model
from refinecap.predictions import Predictions
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import Vocabulary
from refinecap.training.loop import RESUME_FORMAT
from refinecap.training.xe import train_xe
from tests import toys

SAMPLES_DIRECTORY = Path(__file__).with_name("samples")


def test_v1_manifests_load():
    images = [ImageFile(7, "photos/a.jpg", "0" * 64), ImageFile("é.jpg", "é.jpg", None)]
    assert read_images(SAMPLES_DIRECTORY / "images-v1.json") == ImageManifest(images, is_demo=False)
    assert read_captions(SAMPLES_DIRECTORY / "captions-v1.json") == [
        CaptionedImage(7, "train", ("A café.", "A dog")),
        CaptionedImage("é.jpg", "test", ()),
    ]


def test_v1_vocabulary_and_corpus_load():
    vocabulary = Vocabulary.load(SAMPLES_DIRECTORY / "vocabulary-v1.json")
    corpus = Corpus.load(SAMPLES_DIRECTORY / "corpus-v1.safetensors")
    assert vocabulary.concepts == ("dog",)
    assert vocabulary.decode(corpus.encode(vocabulary)) == "a café a dog"
    assert (corpus.ids, corpus.splits) == ([7, "é.jpg"], ["train", "test"])
    assert (list(corpus.caption_starts), list(corpus.image_starts)) == ([0, 2, 4], [0, 2, 2])


@pytest.mark.parametrize(
    ("head", "caption", "log_probability"),
    [
        ("none", "w0 w2 w7 w10 w1", -1.9881),
        ("paper", "w0 w2 w7 w1", -2.2404),
        ("evidence", "w0 w2 w4 w11 w1", -1.5008),
    ],
)
def test_v1_checkpoint_reproduces_captions(head, caption, log_probability):
    captioner = Captioner.load(
        SAMPLES_DIRECTORY / f"model-{head}-v1.safetensors", device="cpu", precision="fp32"
    )
    (description,) = captioner.describe(np.sin(np.arange(20.0)).reshape(2, 10))
    assert description.caption == caption
    assert description.candidates[0].log_probability == pytest.approx(log_probability, abs=1e-3)


def test_v2_model_reproduces_captions_and_training_images():
    path = SAMPLES_DIRECTORY / "model-evidence-v2.safetensors"
    captioner = Captioner.load(path, device="cpu", precision="fp32")
    assert captioner.caption(np.sin(np.arange(20.0)).reshape(2, 10)) == ["w0 w2 w4 w11 w1"]
    assert Model.load(path).training_images == ("0123456789abcdef:",)


def test_v1_predictions_load():
    predictions = Predictions.load(SAMPLES_DIRECTORY / "predictions-v1.safetensors")
    assert (predictions.ids, predictions.vocabulary.decode(predictions.tokens[0])) == ([7], "w1 w0")
    assert (predictions.truncated.tolist(), predictions.logit_biases.tolist()) == (
        [False],
        [[0.5, -1, 0]],
    )
    assert (predictions.confidences.tolist(), predictions.regions.tolist()) == (
        [[0.25, 0.75]],
        [[2, 0]],
    )


@pytest.mark.parametrize(("version", "first_loss"), [(1, 2.56431), (2, 2.56283)])
def test_training_resumes_from_stored_checkpoint(version, first_loss, tmp_path):
    shutil.copy(SAMPLES_DIRECTORY / f"resume-v{version}.safetensors", tmp_path / "xe.safetensors")
    architecture = {"width": 8, "feedforward": 4, "encoder_layers": 0, "decoder_layers": 1}
    params = toys.build_params(model=architecture)
    result = train_xe(
        params, toys.build_vocabulary(), toys.build_inputs(tmp_path), toys.CPU, tmp_path
    )
    first, second = result.curve
    assert first["loss"] == first_loss > second["loss"]


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("images-v1.json", read_images),
        ("captions-v1.json", read_captions),
        ("vocabulary-v1.json", Vocabulary.load),
        ("corpus-v1.safetensors", Corpus.load),
        ("model-paper-v1.safetensors", Model.load),
        ("predictions-v1.safetensors", Predictions.load),
        ("resume-v1.safetensors", RESUME_FORMAT.read_arrays),
    ],
)
def test_newer_format_version_is_rejected(tmp_path, name, reader):
    (tmp_path / name).write_bytes(
        (SAMPLES_DIRECTORY / name).read_bytes().replace(b'": 1,', b'": 9,', 1)
    )
    with pytest.raises(UserError, match=f"{name.split('-')[0]} format version 9"):
        reader(tmp_path / name)
