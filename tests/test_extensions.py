"""Extensions through training, decoding and the model file, and the parity check on faulty ones."""

import shutil
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from refinecap import Captioner
from refinecap.decoding.batching import predict_captions
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.errors import UserError
from refinecap.extensions import list_extension_files
from refinecap.hardware import Hardware
from refinecap.model.network import RefineCap
from refinecap.model.refinement import EvidenceHead, PaperHead
from refinecap.model.storage import Model
from refinecap.regions import store
from refinecap.training.objectives import CrossEntropyObjective
from refinecap.training.scst import train_scst
from refinecap.training.xe import train_xe
from tests import toys
from tests.training.test_objectives import OBJECTIVES, compute_step_gradients

BFLOAT16 = Hardware(torch.device("cpu"), torch.bfloat16)
SHIPPED_MODULES = [{"encoder": "box_relation"}, {"encoder": "memory_slots"}, {"decoder": "up_down"}]
PREAMBLE = """
import torch
from torch import nn
from refinecap.model import transformer
"""
ENCODER = """
class Encoder(nn.Module):
    def __init__(self, config, initial_scale=1.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(initial_scale))
        self.frozen = nn.Parameter(torch.ones(2, 2), requires_grad=False)

    def forward(self, x, boxes, mask):
        return {}
"""
POSITIONAL_ENCODER = ENCODER.format(
    "x * self.scale + torch.arange(x.shape[1])[:, None].sin() * x.roll(1, 2)"
)
TORCH_ENCODER = """
class Encoder(nn.Module):
    def __init__(self, config, max_regions):
        super().__init__()
        layer = nn.TransformerEncoderLayer(config.width, 2, 8, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 1)
        self.register_buffer("positions", torch.randn(max_regions, config.width).bfloat16())

    def forward(self, x, boxes, mask):
        return self.layers(x + self.positions, src_key_padding_mask=~mask)
"""
DECODER = """
class Decoder(nn.Module):
    def __init__(self, config, vocabulary_size):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, config.width)
        self.layer = nn.TransformerDecoderLayer(config.width, 2, 8, batch_first=True)

    def forward(self, input_ids, memory, memory_mask, **ignored):
        future = torch.ones(2 * input_ids.shape[1:], dtype=torch.bool).triu({})
        x = self.embedding(input_ids)
        return self.layer(x, memory, future, memory_key_padding_mask=~memory_mask)
"""
HEAD = """
class Head(nn.Module):
    def __init__(self, config, concept_count):
        super().__init__()
        self.tags = nn.Linear(config.width, concept_count)

    def encode(self, memory, memory_mask, raw_features):
        return dict(concept_logits=self.tags(memory[:, 0]))

    def forward(self, hidden_states, state):
        return {}
"""


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Toy inputs, in a project directory with the shipped extensions."""
    shutil.copytree(Path(__file__).parents[1] / "extensions", tmp_path / "extensions")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    return toys.build_inputs(tmp_path)


def write_extension(source, name="mine"):
    Path(f"extensions/{name}.py").write_text(PREAMBLE + textwrap.dedent(source))


def run_xe(inputs, hardware=toys.CPU, **sections):
    params = toys.build_params(**sections)
    return train_xe(params, toys.build_vocabulary(), inputs, hardware, Path("checkpoints"))


def run_scst(inputs, model, hardware=toys.CPU, **settings):
    return train_scst(
        toys.build_params(scst=settings), model, inputs, hardware, Path("checkpoints")
    )


def decode_all_images(network, inputs, execution):
    loader, rows = FeatureLoader(inputs.store, execution, 0), np.arange(len(inputs.store))
    generator = CaptionGenerator([network], execution)
    predictions = predict_captions(generator, BeamSearch(2), inputs.corpus.ids, rows, loader, 7, "")
    return list(map(network.vocabulary.decode, predictions.tokens.tolist()))


@pytest.mark.parametrize("hardware", [toys.CPU, BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("settings", SHIPPED_MODULES, ids=lambda settings: str(*settings.values()))
def test_shipped_module_trains_and_decodes_as_reference(settings, hardware, inputs):
    result = run_xe(inputs, hardware, model=settings, xe={"epochs": 3})
    assert result.curve[-1]["val_loss"] < result.curve[0]["val_loss"]
    network = run_scst(inputs, result.model, hardware, epochs=1).model.network
    expected = decode_all_images(network, inputs, toys.REFERENCE)
    for execution in (toys.DYNAMIC, toys.STATIC):
        assert decode_all_images(network, inputs, execution) == expected


def test_shipped_extensions_are_under_60_lines(inputs):
    line_counts = [len(path.read_text().splitlines()) for path in Path("extensions").glob("*.py")]
    assert len(line_counts) == 4 and max(line_counts) < 60


def test_order_dependent_encoder_gives_same_captions_on_every_path(inputs):
    write_extension(POSITIONAL_ENCODER)
    model = run_xe(inputs, model={"encoder": "mine"}, xe={"epochs": 8}).model
    model.save(Path("model"))
    expected = decode_all_images(model.network, inputs, toys.REFERENCE)
    assert decode_all_images(model.network, inputs, toys.DYNAMIC) == expected
    features = [regions.features for regions in inputs.store.read_rows(range(30))]
    captioner = Captioner.load("model", precision="fp32", device="cpu", project_directory=".")
    assert captioner.caption(features) == expected
    assert captioner.caption([array[::-1].copy() for array in features]) != expected


def test_options_scalar_parameters_and_auxiliary_losses_take_effect(inputs):
    write_extension(ENCODER.format('x, {"shrink": self.scale.square().expand(len(x))}'))
    settings = {"encoder": "mine", "encoder_options": {"initial_scale": 3.0}}
    result = run_xe(inputs, model=settings, xe={"weight_decay": 0.5})
    first, second = (row["loss/shrink"] for row in result.curve)
    assert 9 > first > second > 8
    assert (result.model.network.encoder.frozen == 1).all()
    result.save(Path("model"), Path("curve.csv"))
    assert "loss/shrink" in Path("curve.csv").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("role", "source"),
    [
        ("encoder", TORCH_ENCODER),
        ("decoder", DECODER.format(1)),
        ("decoder", "class Decoder(transformer.Decoder):\n    supports_packing = False"),
        ("head", HEAD.format('self.tags(hidden_states) * state["concept_logits"][:, None]')),
    ],
    ids=["torch-encoder", "torch-decoder", "unpacked-decoder", "head"],
)
def test_plain_module_decodes_as_reference(role, source, inputs):
    write_extension(source)
    model = run_xe(inputs, BFLOAT16, model={role: "mine"}).model
    expected = decode_all_images(model.network, inputs, toys.REFERENCE)
    assert decode_all_images(model.network, inputs, toys.DYNAMIC) == expected
    model.save(Path("model"))
    (description,) = Captioner.load("model", project_directory=".").describe(np.ones((2, 10)))
    assert (description.concepts[0].region is None) == (role == "head")


@pytest.mark.parametrize("hardware", [toys.CPU, BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("role", "source", "message"),
    [
        ("decoder", DECODER.format(2), "not causal"),
        ("encoder", ENCODER.format("x + x.mean(1, keepdim=True)"), "reads padding"),
        ("encoder", ENCODER.format("x - x[:, :1].mean(0)"), "mixes the images"),
        ("encoder", ENCODER.format("x + torch.randn_like(x)"), "deterministic"),
        (
            "encoder",
            ENCODER.format('x, {"mine": self.scale}'),
            r"loss 'mine' is \(\), but must be a tensor of shape \(3,\)",
        ),
        ("head", HEAD.format("self.tags(hidden_states.cumsum(1))"), "Parity check failed"),
        ("decoder", DECODER.format(1) + "    supports_kv_cache = True", "supports_kv_cache"),
        ("encoder", ENCODER.format("x.mean(1)"), r"model\.encoder mine: its output is \(3, 16\)"),
        ("encoder", ENCODER.format('x, {"mine": x.mean((1, 2))}'), "losses 'mine'.*reads padding"),
        (
            "decoder",
            DECODER.format(1).rstrip() + " + (input_ids == 0).sum(1)[:, None, None] * x",
            "not causal",
        ),
    ],
    ids=[
        "peeks",
        "padding",
        "batch",
        "random",
        "scalar-loss",
        "head-mixes",
        "false-flag",
        "shape",
        "loss-padding",
        "length",
    ],
)
def test_parity_check_stops_faulty_module(role, source, message, hardware, inputs):
    write_extension(source)
    with pytest.raises(UserError, match=message):
        run_xe(inputs, hardware, model={role: "mine"})


def test_parity_check_stops_edit_that_engine_would_ignore(inputs, monkeypatch):
    compute_logits = RefineCap.compute_logits
    monkeypatch.setattr(RefineCap, "compute_logits", lambda *x: (1.1 * compute_logits(*x)[0], {}))
    with pytest.raises(UserError, match=r"engine's log-probabilities.*runtime\.optimize=false"):
        run_xe(inputs)
    assert run_xe(inputs, runtime={"optimize": False}).curve


@pytest.mark.parametrize("phase", ["xe", "scst"])
@pytest.mark.parametrize(("head", "head_class"), [("paper", PaperHead), ("evidence", EvidenceHead)])
def test_edited_logit_bias_changes_every_path_alike(head, head_class, phase, inputs, monkeypatch):
    build_objective, *settings = OBJECTIVES[phase]
    arguments = build_objective, toys.build_network(head), inputs, np.array([0, 1, 3, 4])
    _, original = compute_step_gradients(*arguments, toys.REFERENCE, *settings)
    forward = head_class.forward
    monkeypatch.setattr(head_class, "forward", lambda *x: 3 * forward(*x).square())
    expected = compute_step_gradients(*arguments, toys.REFERENCE, *settings)
    assert (expected[1] - original).norm() > 0.02 * original.norm()
    for execution in (toys.DYNAMIC, toys.STATIC):
        actual = compute_step_gradients(*arguments, execution, *settings)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_graph_break_in_extension_gives_same_gradients(inputs):
    write_extension(ENCODER.format("x * self.scale if mask.sum().item() > 2 else x"))
    network = toys.build_network(encoder="mine")
    arguments = CrossEntropyObjective, network, inputs, np.array([0, 1, 3, 4])
    compiled = Execution(toys.CPU, static_shapes=True, compile_backend="eager")
    torch.testing.assert_close(
        compute_step_gradients(*arguments, compiled),
        compute_step_gradients(*arguments, toys.REFERENCE),
    )


def test_rewards_are_weighted_and_each_has_a_curve(inputs):
    write_extension("""
        def compute_rewards(captions, references, image_ids):
            assert all(texts[0].startswith("w0") for texts in references)
            return [float(image_id.endswith(".png")) for image_id in image_ids]
    """)
    weights = {"CIDEr-D": 1, "ROUGE-L": 2, "mine": -3, "distinct_words": 0.5}
    row = run_scst(inputs, run_xe(inputs).model, rewards=weights).curve[-1]
    assert row["reward/mine"] == 1 and 0 < row["reward/distinct_words"] <= 1
    expected = sum(weight * row[f"reward/{name}"] for name, weight in weights.items())
    assert row["reward"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("result", "message"),
    [("[1.0]", "1 values for 40"), ("None", "a number"), ("[1e999] * len(captions)", "finite")],
)
def test_invalid_reward_result_names_its_file(result, message, inputs):
    write_extension(f"def compute_rewards(captions, references): return {result}")
    with pytest.raises(UserError, match=rf"extensions/mine\.py.*{message}"):
        run_scst(inputs, run_xe(inputs).model, rewards={"mine": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "absent"}, r"absent\.py does not exist.*box_relation"),
        ({"encoder": "up_down"}, "must define `Encoder`"),
        ({"encoder": "memory_slots", "encoder_options": {"slots": 3}}, "encoder_options.*slots"),
        ({"head_options": {"rank": 3}}, "head_options.*rank"),
    ],
)
def test_invalid_extension_setting_is_named(settings, message, inputs):
    with pytest.raises(UserError, match=message):
        run_xe(inputs, model=settings)


def test_model_that_requires_boxes_rejects_features_without_them(inputs):
    settings = {"encoder": "box_relation"}
    run_xe(inputs, model=settings).model.save(Path("model"))
    with pytest.raises(UserError, match="requires_boxes"):
        Captioner.load("model", project_directory=".").caption(np.ones((2, 10)))
    regions = [store.Regions(np.ones((2, 10), np.half), np.zeros((2, 4)))] * 30
    store.write_store(Path("plain.h5"), inputs.corpus.ids, regions, 3, {"source": "toy"})
    with pytest.raises(UserError, match=r"requires_boxes.*plain\.h5"):
        run_xe(replace(inputs, store=store.FeatureStore(Path("plain.h5"))), model=settings)


def test_model_file_runs_extension_only_from_named_project(inputs, capsys):
    write_extension(POSITIONAL_ENCODER)
    run_xe(inputs, model={"encoder": "mine"}).model.save(Path("model"))
    write_extension(POSITIONAL_ENCODER + "open('imported', 'w').close()")
    with pytest.raises(UserError, match=r"needs extensions/mine\.py.*--project-directory"):
        Model.load(Path("model"))
    assert not Path("imported").exists()
    Model.load(Path("model"), Path())
    assert Path("imported").exists() and "changed after" in capsys.readouterr().err
    write_extension(POSITIONAL_ENCODER.replace("scale", "gain"))
    with pytest.raises(UserError, match=r"do not fit the current extensions/mine\.py"):
        Model.load(Path("model"), Path())


def test_fine_tuning_into_extension_keeps_matching_weights(inputs):
    start = run_xe(inputs).model
    start.save(Path("model"))
    xe = {"start_from": "model", "epochs": 0}
    network = run_xe(inputs, model={"encoder": "box_relation"}, xe=xe).model.network
    torch.testing.assert_close(
        network.encoder.layers.state_dict(), start.network.encoder.layers.state_dict()
    )


def test_fine_tuning_skips_tensor_whose_shape_changed_with_options(inputs, capsys):
    run_xe(inputs, model={"encoder": "box_relation"}).model.save(Path("model"))
    settings = {"encoder": "box_relation", "encoder_options": {"frequency_count": 8}}
    network = run_xe(inputs, model=settings, xe={"start_from": "model", "epochs": 0}).model.network
    assert torch.equal(
        network.encoder.frequencies, type(network.encoder)(network.settings, 8).frequencies
    )
    assert "untrained: encoder.frequencies, encoder.geometry.weight." in capsys.readouterr().err


def test_decoder_loss_ignores_empty_captions(inputs):
    write_extension(DECODER.format(1).rstrip() + ', {"mine": input_ids.sum(1).float()}')
    network = toys.build_network(decoder="mine")
    context = network.encode_images(toys.build_regions(network, [3]))
    _, losses = network(context, torch.tensor([[[1, 5, 6], [1, 7, 0], [1, 0, 0]]]))
    assert losses["mine"].tolist() == [10]


def test_wrapped_evidence_head_gets_its_prior(inputs):
    write_extension("""
        from refinecap.model.refinement import EvidenceHead
        class Head(nn.Module):
            def __init__(self, config, concept_count):
                super().__init__()
                self.inner = EvidenceHead(config, concept_count)
            def encode(self, *arguments): return self.inner.encode(*arguments)
            def forward(self, *arguments): return self.inner(*arguments)
    """)
    assert run_xe(inputs, model={"head": "mine"}).curve == run_xe(inputs).curve


def test_stage_depends_on_its_extensions_and_their_imports(inputs):
    write_extension("from extensions.shared import x\nfrom . import up_down")
    write_extension("import extensions.memory_slots", "shared")
    params = toys.build_params(
        model={"encoder": "mine", "head": "unused", "refine": False},
        scst={"rewards": {"distinct_words": 1}},
    )
    xe_names, scst_names = (
        {p.stem for p in list_extension_files(params, stage)} for stage in ("xe", "scst")
    )
    assert xe_names == {"mine", "shared", "up_down", "memory_slots"}
    assert scst_names == {"distinct_words"}
