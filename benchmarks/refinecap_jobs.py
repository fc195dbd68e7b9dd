"""RefineCap's job for each benchmark, built from the same code as the pipeline stages."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.workload import (
    BATCH_SIZE,
    BEAM_WIDTH,
    CAPTIONS_PER_IMAGE,
    MAX_LENGTH,
    Job,
    Workload,
    fit_eos_logit,
    tune_eos_bias,
)
from refinecap.decoding.batching import map_batches, select_batch_size
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch, Sampling
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.formats import Array
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.tokenizers import ptb
from refinecap.model.network import ModelDimensions, RefineCap, RegionBatch
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import PAD, START
from refinecap.training.batches import CaptionDataset
from refinecap.training.context import TrainingContext, TrainingInputs
from refinecap.training.loop import TrainingLoop
from refinecap.training.rewards import RewardScorer
from refinecap.training.scst import build_scst_loop
from refinecap.training.xe import build_xe_loop


def _build_training_context(workload: Workload) -> TrainingContext:
    torch.manual_seed(0)
    network = RefineCap(
        workload.params.model,
        ModelDimensions(*workload.region_shape, MAX_LENGTH),
        workload.vocabulary,
    )
    features, tokens = workload.generate_probe_inputs()
    boxes = torch.tensor([0.0, 0, 1, 1]).expand(*features.shape[:2], 4)
    regions = RegionBatch(features, boxes, torch.ones(features.shape[:2], dtype=torch.bool))
    input_ids = torch.nn.functional.pad(tokens[..., :-1], (1, 0), value=START)
    fit_eos_logit(network.output, lambda: network.eval()(network.encode_images(regions), input_ids))
    inputs = TrainingInputs(workload.store, workload.corpus, workload.texts)
    return TrainingContext(
        network, workload.params, workload.params.xe, inputs, workload.hardware, workload.directory
    )


def _build_epoch_job(
    loop: TrainingLoop, context: TrainingContext, include_validation: bool = False
) -> Job:
    def run_iteration() -> None:
        loop.state.step = 0
        loop.train_epoch()
        if include_validation:
            context.validator.evaluate_captions()

    return Job(run_iteration, 1 if include_validation else context.epoch_steps)


def build_xe_job(workload: Workload, include_validation: bool = False) -> Job:
    context = _build_training_context(workload)
    return _build_epoch_job(build_xe_loop(context, workload.params.xe), context, include_validation)


def build_scst_job(workload: Workload, include_validation: bool = False) -> Job:
    context = _build_training_context(workload)
    job = _build_epoch_job(
        build_scst_loop(context, workload.params.scst), context, include_validation
    )
    generator = CaptionGenerator([context.network], Execution.from_hardware(workload.hardware))
    (regions,) = context.loader.load_batches([np.arange(BATCH_SIZE)])
    uniforms = torch.rand(
        BATCH_SIZE, CAPTIONS_PER_IMAGE, MAX_LENGTH, device=workload.hardware.device
    )
    samples, _ = generator.generate(
        generator.encode_images(regions), Sampling(CAPTIONS_PER_IMAGE), uniforms
    )
    mean_length = float((samples != PAD).sum(2).float().mean())
    return Job(lambda: job.run_iteration() or mean_length, job.unit_count)


def build_beam_job(workload: Workload) -> Job:
    context = _build_training_context(workload)
    execution, rows = (
        Execution.from_hardware(workload.hardware),
        workload.corpus.get_split_rows("val"),
    )
    loader = FeatureLoader(workload.store, execution, workload.params.runtime.workers)
    generator = CaptionGenerator([context.network], execution)
    batch_size = select_batch_size(execution, BEAM_WIDTH, None)

    def decode_batch(_: Array, regions: RegionBatch) -> list[Tensor]:
        contexts = generator.encode_images(regions)
        return [generator.generate(contexts, BeamSearch(BEAM_WIDTH))[0][:, 0]]

    def run_iteration(rows: Array = rows) -> float:
        (tokens,) = map_batches(decode_batch, rows, loader, execution, batch_size, "beam")
        return float((tokens != PAD).sum(1).mean())

    tune_eos_bias(generator.networks[0].output.bias, lambda: run_iteration(rows[:BATCH_SIZE]))
    return Job(run_iteration, len(rows))


def build_reward_job(workload: Workload) -> Job:
    rows = workload.corpus.get_split_rows("train")
    reward = RewardScorer(
        workload.params.scst, workload.corpus, workload.vocabulary, rows, workload.texts
    )
    samples = workload.generate_sentences(BATCH_SIZE * CAPTIONS_PER_IMAGE, seed=1)
    samples_by_image = [samples[image::BATCH_SIZE] for image in range(BATCH_SIZE)]
    sample_corpus = Corpus.from_words(range(BATCH_SIZE), ["train"] * BATCH_SIZE, samples_by_image)
    dataset = CaptionDataset(sample_corpus, workload.vocabulary, MAX_LENGTH)
    tokens = dataset.get_targets(np.arange(BATCH_SIZE)).numpy()
    batches = np.split(rows[: 10 * BATCH_SIZE], 10)

    def run_iteration() -> None:
        for batch in batches:
            reward.score_samples(batch, tokens)

    return Job(run_iteration, len(batches))


def build_score_job(workload: Workload) -> Job:
    captions, references = workload.generate_scoring_texts()

    def run_iteration() -> None:
        ptb._scan_tokens_cached.cache_clear()
        assert Scorer(references).score(captions).corpus

    return Job(run_iteration, len(captions))
