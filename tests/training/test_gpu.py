"""Compares the GPU path (bfloat16, torch.compile, CUDA graphs) with float32 on CPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch
from refinecap.engine.execution import Execution
from refinecap.hardware import Hardware
from refinecap.training.scst import train_scst
from refinecap.training.xe import train_xe
from tests import toys
from tests.training.test_objectives import OBJECTIVES, compute_step_gradients

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
    pytest.mark.parametrize("compiler", [None, "inductor"]),
    pytest.mark.parametrize("head", ["paper", "evidence"]),
]


@pytest.fixture(autouse=True)
def _compiler_reset():
    torch.compiler.reset()


def build_gpu_execution(dtype, compiler):
    return Execution(Hardware(torch.device("cuda", 0), dtype), True, compiler)


@pytest.mark.parametrize("phase", OBJECTIVES)
def test_gradients_match_cpu(phase, head, compiler, tmp_path):
    build_objective, *settings = OBJECTIVES[phase]
    inputs, network = toys.build_inputs(tmp_path), toys.build_network(head)
    actual, expected = (
        compute_step_gradients(
            build_objective,
            network,
            inputs,
            inputs.corpus.get_split_rows("train"),
            execution,
            *settings,
        )
        for execution in (build_gpu_execution(torch.float32, compiler), toys.DYNAMIC)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_cuda_graph_replay_uses_new_inputs(head, compiler):
    network = toys.build_network(head)
    generators = [
        CaptionGenerator([network], e)
        for e in (build_gpu_execution(torch.float32, compiler), toys.DYNAMIC)
    ]
    for seed in range(3):
        outputs = []
        for generator in generators:
            regions = toys.build_regions(network, [3, 1, 2, 3], generator.execution, seed)
            outputs.append(
                [
                    tensor[:, 0].cpu()
                    for tensor in generator.generate(
                        generator.encode_images(regions), BeamSearch(3)
                    )
                ]
            )
        torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)


def test_graph_is_shared_safely_by_threads_and_inference_modes(head, compiler):
    network, execution = toys.build_network(head), build_gpu_execution(torch.float32, compiler)
    generator = CaptionGenerator([network], execution)
    batches = [toys.build_regions(network, [3] * 8, execution, seed) for seed in range(40)]
    contexts = list(map(generator.encode_images, batches))
    generate = partial(generator.generate, strategy=BeamSearch(3))
    with torch.inference_mode():
        expected = list(map(generate, contexts))
    with ThreadPoolExecutor(4) as executor:
        torch.testing.assert_close(list(executor.map(generate, contexts)), expected)


def test_training_curves_match_cpu(head, compiler, tmp_path, monkeypatch):
    inputs, curves = toys.build_inputs(tmp_path, image_count=90), []
    params = toys.build_params(model={"dropout": 0, "head": head}, xe={"epochs": 4, "lr": 0.003})
    for execution in (build_gpu_execution(torch.bfloat16, compiler), toys.DYNAMIC):
        monkeypatch.setattr(Execution, "from_hardware", lambda *_, execution=execution: execution)
        directory = tmp_path / execution.device.type  # else one run could resume the other
        xe = train_xe(params, toys.build_vocabulary(), inputs, execution.hardware, directory)
        scst = train_scst(params, xe.model, inputs, execution.hardware, directory)
        curves.append(([row["loss"] for row in xe.curve], scst.curve[-1]["reward"]))
    (losses, reward), (cpu_losses, cpu_reward) = curves
    assert losses == pytest.approx(cpu_losses, rel=0.01)
    assert reward == pytest.approx(cpu_reward, rel=0.2)
