"""Compares each fused kernel with its reference in `model.operations`."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

from refinecap.engine.logits import Logits
from refinecap.engine.packing import Packing
from refinecap.model.operations import (
    add_and_normalize,
    apply_sigmoid_gate,
    attend,
    compute_additive_scores,
    pool_log_mean_exp,
)
from tests import toys


@pytest.fixture(autouse=True)
def _engine():
    with toys.DYNAMIC.activate():
        yield


parametrize_precision = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)]
)


def assert_outputs_and_gradients_close(function, inputs, tolerance):
    results = []
    for cast, execution in (
        (torch.Tensor.clone, toys.DYNAMIC),
        (torch.Tensor.double, toys.REFERENCE),
    ):
        leaves = [cast(tensor).requires_grad_() for tensor in inputs]
        with execution.activate():
            output = function(*leaves)
        d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad((output * d_output).sum(), leaves)])
    for fused, reference in zip(*results, strict=True):
        assert (fused - reference).abs().max() <= tolerance * reference.abs().max()


def build_layer_norm(weight, bias):
    norm = torch.nn.LayerNorm(len(weight))
    del norm.weight, norm.bias
    norm.weight, norm.bias = weight, bias
    return norm


def build_random_mask(*shape):
    return (torch.rand(shape) < 0.5) | (torch.arange(shape[-1]) == 3)


@parametrize_precision
def test_residual_norm_matches_reference(dtype, tolerance):
    torch.manual_seed(0)
    inputs = [*torch.randn(2, 7, 10, 37).to(dtype), *torch.randn(2, 37)]
    assert_outputs_and_gradients_close(
        lambda x, y, *w: add_and_normalize(x, y, build_layer_norm(*w), 0), inputs, tolerance
    )


def test_dropout_mask_is_independent_and_reused_in_backward():
    torch.manual_seed(0)
    residual, update = torch.randn(2, 500, 200).unbind()
    residual.requires_grad_(), update.requires_grad_()
    norm = torch.nn.LayerNorm(200)
    output = add_and_normalize(residual, update, norm, 0.25)
    output.backward(torch.randn_like(output))
    dropped = update.grad == 0
    torch.testing.assert_close(output, norm(residual + update * ~dropped / 0.75))
    torch.testing.assert_close(update.grad, residual.grad * ~dropped / 0.75)
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.005)
    for axis in (0, 1):
        joint_rate = (dropped & dropped.roll(1, axis)).float().mean().item()
        assert joint_rate == pytest.approx(0.25**2, abs=0.003)
    assert not torch.equal(add_and_normalize(residual, update, norm, 0.25), output)


@parametrize_precision
@pytest.mark.parametrize("scale", [1, 10])
def test_additive_scores_match_reference(dtype, tolerance, scale):
    torch.manual_seed(0)
    mask = build_random_mask(4, 5)
    inputs = [scale * torch.randn(4, size, 35).to(dtype) for size in (9, 5)] + [torch.randn(35)]
    assert_outputs_and_gradients_close(
        lambda queries, keys, weight: compute_additive_scores(queries, keys, mask, weight),
        inputs,
        tolerance,
    )


@parametrize_precision
@pytest.mark.parametrize("mask_shape", [(4, 9, 21), (4, 21)])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(2, 16), (3, 96)])
def test_attention_matches_reference(dtype, tolerance, heads, width, has_bias, mask_shape):
    torch.manual_seed(0)
    mask = build_random_mask(*mask_shape)
    shapes = [(4, 9, width), (4, 21, 2 * width), (4, heads, 9, 21)][: 2 + has_bias]
    assert_outputs_and_gradients_close(
        lambda queries, key_values, *bias: attend(queries, key_values, mask, heads, *bias),
        [torch.randn(shape).to(dtype) for shape in shapes],
        tolerance,
    )


@parametrize_precision
def test_log_mean_exp_matches_reference(dtype, tolerance):
    torch.manual_seed(0)
    mask, scores = build_random_mask(4, 6), (30 * torch.randn(4, 6, 37)).to(dtype)
    assert_outputs_and_gradients_close(lambda x: pool_log_mean_exp(x, mask), [scores], tolerance)


@parametrize_precision
def test_sigmoid_gate_matches_reference(dtype, tolerance):
    torch.manual_seed(0)
    inputs = [(4 * torch.randn(4, 6, 37)).to(dtype), torch.randn(4, 37)]
    assert_outputs_and_gradients_close(apply_sigmoid_gate, inputs, tolerance)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: attend(x, x, torch.ones(2, 3, dtype=torch.bool), 2),
        lambda x: attend(x, x.repeat(1, 1, 2), torch.ones(2, 9, dtype=torch.bool), 2),
        lambda x: compute_additive_scores(x, x, torch.ones(2, 9, dtype=torch.bool), x[0, 0]),
        lambda x: pool_log_mean_exp(x, torch.ones(1, 3, dtype=torch.bool)),
    ],
)
def test_mismatched_shapes_never_reach_a_kernel(call):
    with pytest.raises(ValueError, match=r"shape|does not fit"):
        call(torch.ones(2, 3, 4))


def build_random_logits(dtype, word_count=203, concept_count=21):
    """Return 40 rows: 39 packed from 6 images of 8 columns, and a padding row."""
    torch.manual_seed(0)
    return Logits(
        (4 * torch.randn(40, word_count)).to(dtype),
        torch.randn(6, 8, concept_count),
        4 + torch.randperm(word_count - 4)[:concept_count],
        Packing.from_mask(torch.randperm(48).view(6, 8) < 39, 8),
        torch.randint(3, (40,)),
    )


@parametrize_precision
def test_target_log_probs_match_reference(dtype, tolerance):
    logits, targets = build_random_logits(dtype), torch.randint(4, 203, (40,))
    assert_outputs_and_gradients_close(
        lambda *floats: Logits(*floats, *logits[2:]).gather_log_probs(targets)[:39],
        logits[:2],
        tolerance,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_top_k_and_sampling_match_reference(dtype):
    logits = build_random_logits(dtype)
    logits.suppression_levels.clamp_(min=1)
    reference = logits._replace(token_logits=logits.token_logits.double())
    log_probs, token_ids = logits.select_top_k(7)
    torch.testing.assert_close(log_probs, reference.select_top_k(7)[0].float())
    torch.testing.assert_close(
        log_probs, reference.compute_log_probs().gather(1, token_ids).float()
    )
    for uniforms in (*torch.rand(5, 40), torch.zeros(40)):
        log_probs, token_ids = logits.sample_tokens(uniforms)
        assert torch.equal(token_ids, reference.sample_tokens(uniforms)[1])
        torch.testing.assert_close(log_probs, reference.sample_tokens(uniforms)[0].float())


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
def test_non_finite_logit_propagates_to_loss(value):
    logits = build_random_logits(torch.float32)
    logits.token_logits[3, 100] = value
    finite = logits.gather_log_probs(torch.full((40,), 9)).isfinite()
    assert finite.tolist() == [row != 3 for row in range(40)]


def test_kernel_is_loaded_from_disk_cache_even_after_truncation(tmp_path):
    """Freshly compiled code rounds differently, so a first run would not match later runs."""
    code = (
        "import numpy as np; from refinecap.engine.kernels.gating import forward;"
        "x = np.ones((1, 1, 4), np.float32); forward(x, x[0], x.copy());"
        "stats = forward.dispatcher.stats; print(len(stats.cache_hits), len(stats.cache_misses))"
    )
    command, environment = (
        [sys.executable, "-c", code],
        os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
    )
    for pattern in ("*.nbc", "*.nbi", "none"):
        assert subprocess.check_output(command, env=environment).split() == [b"1", b"0"]
        for path in tmp_path.rglob(pattern):
            os.truncate(path, path.stat().st_size // 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_runs_operations_after_parent_ran_kernels():
    inputs = torch.randn(8, 50, 300), torch.randn(8, 300)
    expected = apply_sigmoid_gate(*inputs)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: torch.testing.assert_close(apply_sigmoid_gate(*inputs), expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
