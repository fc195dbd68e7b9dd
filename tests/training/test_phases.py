import csv
import os
import signal
from dataclasses import replace

import pytest
import torch

from refinecap.errors import UserError
from refinecap.hardware import Hardware
from refinecap.model.storage import Model
from refinecap.regions import store
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import SPECIAL_TOKENS, Vocabulary
from refinecap.training.initialization import initialize_network
from refinecap.training.scst import train_scst
from refinecap.training.trainer import Trainer
from refinecap.training.validation import Validator
from refinecap.training.xe import train_xe
from tests import toys

VOCABULARY = toys.build_vocabulary()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return toys.build_inputs(tmp_path_factory.mktemp("toys"), image_count=90)


@pytest.fixture(scope="module")
def xe_model_path(inputs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("xe")
    run_xe(inputs, directory, xe={"epochs": 8}).model.save(directory / "model.safetensors")
    return directory / "model.safetensors"


def run_xe(inputs, directory, hardware=toys.CPU, **sections):
    directory.mkdir(exist_ok=True)
    return train_xe(toys.build_params(**sections), VOCABULARY, inputs, hardware, directory)


def run_scst(inputs, directory, model_path, **sections):
    directory.mkdir(exist_ok=True)
    return train_scst(
        toys.build_params(**sections), Model.load(model_path), inputs, toys.CPU, directory
    )


def assert_same_weights(actual, expected):
    torch.testing.assert_close(
        actual.network.state_dict(), expected.network.state_dict(), atol=0, rtol=0
    )


def test_scst_validates_xe_model_first_and_increases_reward(inputs, xe_model_path, tmp_path):
    result = run_scst(inputs, tmp_path, xe_model_path, scst={"epochs": 5, "lr": 0.003})
    result.save(tmp_path / "model", tmp_path / "curve.csv")
    first, *rows = csv.DictReader((tmp_path / "curve.csv").read_text().splitlines())
    assert (int(first["epoch"]), first["reward"]) == (Model.load(xe_model_path).epoch, "")
    assert float(rows[-1]["reward"]) > float(rows[0]["reward"]) > 1
    assert float(rows[0]["baseline"]) == pytest.approx(float(rows[0]["reward"]), abs=1e-4)
    best = max([first, *rows], key=lambda row: float(row["CIDEr-D"]))
    assert result.model.epoch == int(best["epoch"])


def test_diverging_scst_keeps_xe_weights_and_logs_message(inputs, xe_model_path, tmp_path, capsys):
    settings = {"scst": {"epochs": 9, "lr": 0.5}, "validation": {"patience": 2}}
    result = run_scst(inputs, tmp_path, xe_model_path, **settings)
    assert len(result.curve) == 3  # the initial validation, plus `patience` epochs
    assert_same_weights(result.model, Model.load(xe_model_path))
    assert "No SCST epoch exceeded the XE model" in capsys.readouterr().err


def test_early_stopping_keeps_best_epoch(inputs, tmp_path, monkeypatch):
    scores, validated_weights = iter([0.1, 0.5, 0.4, 0.5, 0.9]), []

    def evaluate_captions_stub(validator):
        validated_weights.append(validator.network.output.weight.clone())
        return {"val_loss": 1.0, "CIDEr-D": next(scores)}

    monkeypatch.setattr(Validator, "evaluate_captions", evaluate_captions_stub)
    result = run_xe(inputs, tmp_path, xe={"epochs": 5}, validation={"patience": 2})
    assert (len(result.curve), result.model.epoch) == (4, 2)
    assert torch.equal(result.model.network.output.weight, validated_weights[1])


def test_tag_pretraining_precedes_xe_and_requires_refinement(inputs, tmp_path):
    curve = run_xe(inputs, tmp_path / "a", xe={"tag_epochs": 2}, model={"head": "paper"}).curve
    assert [(row["epoch"], row["phase"]) for row in curve] == [
        (1, "tags"),
        (2, "tags"),
        (3, "xe"),
        (4, "xe"),
    ]
    assert curve[1]["val_loss"] < curve[0]["val_loss"]
    curve = run_xe(inputs, tmp_path / "b", xe={"tag_epochs": 2}, model={"refine": False}).curve
    assert [row["phase"] for row in curve] == ["xe", "xe"]


@pytest.mark.parametrize("phase", ["xe", "scst"])
@pytest.mark.parametrize("interruption", [signal.SIGTERM, signal.SIGINT, "crash"])
def test_resumed_training_is_bit_identical(
    phase, interruption, inputs, xe_model_path, tmp_path, monkeypatch
):
    def run_training(directory):
        runtime = {"save_seconds": 0 if interruption == "crash" else 1000}
        if phase == "xe":
            return run_xe(inputs, directory, xe={"tag_epochs": 1}, runtime=runtime)
        return run_scst(inputs, directory, xe_model_path, scst={"averaging": 0.9}, runtime=runtime)

    steps, original_train_step = [], Trainer.train_step

    def train_step(trainer, *arguments):
        steps.append(None)
        if interruption == "crash" and len(steps) % 6 == 0:
            raise UserError("crashed")
        if interruption != "crash" and len(steps) % 4 == 0:
            os.kill(os.getpid(), interruption)
        return original_train_step(trainer, *arguments)

    uninterrupted, result, interrupt_count = run_training(tmp_path / "uninterrupted"), None, 0
    monkeypatch.setattr(Trainer, "train_step", train_step)
    while result is None and interrupt_count < 10:
        try:
            result = run_training(tmp_path / "interrupted")
        except UserError:
            interrupt_count += 1
    assert interrupt_count >= 3
    assert len(steps) - interrupt_count * (interruption == "crash") == {"xe": 24, "scst": 16}[phase]
    assert result.curve == uninterrupted.curve
    assert_same_weights(result.model, uninterrupted.model)


def test_corrupt_checkpoint_error_names_file(inputs, tmp_path):
    run_xe(inputs, tmp_path, runtime={"save_seconds": 0})
    checkpoint_path = tmp_path / "xe.safetensors"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"xe\.safetensors.*Delete it"):
        run_xe(inputs, tmp_path)


def test_nan_loss_error_suggests_lower_learning_rate(inputs, tmp_path):
    with pytest.raises(UserError, match=r"NaN.*Lower xe\.lr"):
        run_xe(inputs, tmp_path, xe={"lr": 1e30})


@pytest.mark.parametrize("head", ["paper", "evidence"])
def test_bfloat16_kernels_match_float32_loss_curve(head, inputs, tmp_path):
    settings = {"model": {"dropout": 0, "head": head}, "xe": {"epochs": 4, "lr": 0.003}}
    kernel_result = run_xe(
        inputs, tmp_path, Hardware(torch.device("cpu"), torch.bfloat16), **settings
    )
    reference_result = run_xe(inputs, tmp_path, runtime={"optimize": False}, **settings)
    for kernel_row, reference_row in zip(kernel_result.curve, reference_result.curve, strict=True):
        for column in ("loss", "val_loss"):
            assert kernel_row[column] == pytest.approx(reference_row[column], rel=0.01)


def test_divergence_stops_and_names_learning_rate(inputs, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*Lower xe\.lr"):
        run_xe(inputs, tmp_path, xe={"lr": 3.0})


def test_max_length_follows_training_captions(inputs, tmp_path):
    def get_max_length(word_count, max_words):
        corpus = Corpus.from_words(
            inputs.corpus.ids, inputs.corpus.splits, [[["w0"] * word_count]] * 90
        )
        params = toys.build_params(text={"max_words": max_words})
        return initialize_network(params, VOCABULARY, corpus, inputs.store).sizes.max_length

    assert (get_max_length(5, None), get_max_length(60, None)) == (20, 61)
    with pytest.raises(UserError, match=r"100% .* exceed 20 words.*text\.max_words"):
        get_max_length(60, 20)


def test_training_images_accumulate_over_fine_tuning(inputs, tmp_path):
    xe = {"epochs": 1}
    unrecorded, a, b, c = (f"{number:016}:" for number in range(4))
    for fingerprints in ([], [a, b], [c, b]):  # the first is like a version 1 model
        model = run_xe(replace(inputs, fingerprints=fingerprints), tmp_path, xe=xe).model
        model.save(tmp_path / "model")
        xe["start_from"] = str(tmp_path / "model")
    assert Model.load(tmp_path / "model").training_images == (unrecorded, a, b, c)


def test_corrupt_feature_row_stops_training(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_MAX_BYTES_VERIFIED_ON_OPEN", 100)  # as for a large store
    inputs = toys.build_inputs(tmp_path)
    row = inputs.corpus.get_split_rows("val")[3]
    with inputs.store.path.open("r+b") as file:
        file.seek(inputs.store.offset + row * inputs.store.features[0].nbytes)
        file.write(b"\x01\x02")
    with pytest.raises(UserError, match=r"Cannot read .*toy\.h5"):
        run_xe(inputs, tmp_path)


def test_epoch_repeats_full_passes_until_min_steps(inputs, tmp_path, monkeypatch):
    batch_sizes, original_train_step = [], Trainer.train_step
    monkeypatch.setattr(
        Trainer,
        "train_step",
        lambda t, batch, n: (
            batch_sizes.append(len(batch.local_rows)) or original_train_step(t, batch, n)
        ),
    )
    run_xe(inputs, tmp_path, xe={"epochs": 1, "batch": 50}, validation={"min_steps": 5})
    assert batch_sizes == [50, 10] * 3


@pytest.mark.parametrize(("head", "concept_count"), [("paper", 7), ("evidence", 8)])
def test_fine_tuning_preserves_weights_and_extends_vocabulary(
    head, concept_count, inputs, tmp_path
):
    pretrained = run_xe(inputs, tmp_path, xe={"epochs": 1}, model={"head": head}).model
    pretrained.save(tmp_path / "pretrained")
    params = toys.build_params(
        xe={"start_from": str(tmp_path / "pretrained")}, model={"head": head}
    )
    vocabulary = Vocabulary((*SPECIAL_TOKENS, "rare", "w1", "w0"), ("rare",))
    network = initialize_network(params, vocabulary, inputs.corpus, inputs.store, pretrained)
    assert network.vocabulary.words == (*VOCABULARY.words, "rare")
    assert len(network.vocabulary.concepts) == concept_count
    for name, weight in pretrained.network.state_dict().items():
        assert torch.equal(network.state_dict()[name][tuple(map(slice, weight.shape))], weight)


def test_fine_tuning_rejects_mismatched_extractor_or_architecture(inputs, xe_model_path, tmp_path):
    xe_params = {"start_from": str(xe_model_path)}
    mismatched_inputs = replace(
        inputs, store=toys.build_inputs(tmp_path, 90, extractor="other").store
    )
    with pytest.raises(UserError, match=r"another extractor.*source is 'other', not 'toy'"):
        run_xe(mismatched_inputs, tmp_path, xe=xe_params)
    with pytest.raises(UserError, match=r"set model\.width to 16"):
        run_xe(inputs, tmp_path, xe=xe_params, model={"width": 32})
