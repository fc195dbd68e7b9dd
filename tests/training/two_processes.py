"""Saves gradients, captions and curves for test_distributed.py, with or without torchrun."""

import sys
from pathlib import Path

import torch

from refinecap.decoding.batching import map_batches, predict_captions
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.hardware import init_process_group
from refinecap.training.xe import train_xe
from tests import toys
from tests.training.test_objectives import OBJECTIVES, compute_step_gradients


def save_results(directory: Path, world_size: int) -> None:
    params = toys.build_params(
        runtime={"gpus": world_size}, model={"dropout": 0}, xe={"tag_epochs": 1}
    )
    with init_process_group(params.runtime) as hardware:
        rank_directory = directory / f"{world_size}-{hardware.rank}"
        rank_directory.mkdir()
        inputs, network, execution = (
            toys.build_inputs(rank_directory),
            toys.build_network(),
            Execution(hardware),
        )
        rows, results = inputs.corpus.get_split_rows("train"), {}
        for phase, (build_objective, *settings) in OBJECTIVES.items():
            for batch_size in (7, 1):  # 7 gives uneven shards, and 1 gives rank 1 an empty shard
                metrics, gradient = compute_step_gradients(
                    build_objective, network, inputs, rows[:batch_size], execution, *settings
                )
                results[f"{phase} {batch_size}"] = sum(hardware.all_gather(metrics)), gradient

        loader, rows, decoded = FeatureLoader(inputs.store, execution, 0), rows[:9], []
        predictions = predict_captions(
            CaptionGenerator([network], execution),
            BeamSearch(2),
            inputs.corpus.ids,
            rows,
            loader,
            2,
            "",
        )
        results["tokens"] = torch.from_numpy(predictions.tokens)
        map_batches(
            lambda batch_rows, _: decoded.extend(batch_rows.tolist()) or [],
            rows,
            loader,
            execution,
            2,
            "",
        )
        results["decoded"] = [row for shard in hardware.all_gather(decoded) for row in shard]

        curve = train_xe(params, network.vocabulary, inputs, hardware, rank_directory).curve
        results["curve"] = torch.tensor([[row["loss"], row["val_loss"]] for row in curve])
        if hardware.is_main_process:
            torch.save(results, directory / f"{hardware.world_size}.pt")


if __name__ == "__main__":
    save_results(Path(sys.argv[1]), 2)
