"""The scst stage: self-critical sequence training (Rennie et al., 2017)."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from refinecap.console import log_message
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch, Sampling
from refinecap.engine.execution import Execution
from refinecap.engine.packing import PackedCaptions, copy_to_device
from refinecap.hardware import Hardware
from refinecap.model.network import DecoderContext, RefineCap
from refinecap.model.storage import Model
from refinecap.params import Params, ScstParams
from refinecap.text.vocabulary import PAD
from refinecap.training.batches import Batch, CaptionDataset
from refinecap.training.context import TrainingContext, TrainingInputs, TrainingResult
from refinecap.training.loop import TrainingLoop
from refinecap.training.objectives import Metrics, Objective
from refinecap.training.rewards import RewardScorer
from refinecap.training.trainer import Schedule, Trainer


class SelfCriticalObjective(Objective):
    """REINFORCE. Samples are drawn without gradients, then scored in one teacher-forced pass."""

    phase = "scst"
    metric_names = ("reward", "baseline")
    uses_dropout = False  # the gradient must be on-policy, and sampling uses no dropout

    def __init__(
        self,
        network: RefineCap,
        dataset: CaptionDataset,
        execution: Execution,
        settings: ScstParams,
        reward_scorer: RewardScorer,
    ) -> None:
        super().__init__(network, dataset, execution)
        self._settings, self._reward_scorer = settings, reward_scorer
        self._generator = CaptionGenerator([network], execution)
        self._encode_images = execution.compile_function(network.encode_images, training=True)
        self._compute_loss = execution.compile_function(self.compute_weighted_loss, training=True)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        sample_count, device = self._settings.samples, self.execution.device
        context = self._encode_images(batch.regions)
        self._generator.sync_weights()
        # Draw for the global batch, so that an image's samples do not depend on its rank.
        shape = len(batch.global_rows), sample_count, self.network.sizes.max_length
        noise = np.random.default_rng(batch.seed).random(shape, np.float32)[batch.local_indices]
        uniforms = copy_to_device(torch.from_numpy(noise), device)
        # Rewards and advantages are computed on the host, by the same code for every device.
        tokens = self._generator.generate([context], Sampling(sample_count), uniforms)[0].cpu()

        sample_weights = torch.from_numpy(batch.sample_mask / len(batch.global_rows)).float()
        sample_weights = sample_weights[:, None] / sample_count
        rewards, components = self._compute_rewards(batch, tokens)
        baselines = self._compute_baselines(rewards, sample_weights, batch, context)
        advantages = ((rewards - baselines) * sample_weights)[..., None].expand_as(tokens)
        advantages, tokens = _merge_duplicate_samples(advantages, tokens)
        captions = PackedCaptions.from_tokens(tokens, self.execution.rounding)
        token_weights = advantages.flatten()[captions.flat_indices] * (captions.targets != PAD)
        loss, loss_metrics = self._compute_loss(
            context,
            captions.to(device),
            copy_to_device(token_weights, device),
            self.get_concept_labels(batch),
            self.compute_image_weights(batch),
            True,
        )
        del loss_metrics["loss"]  # the surrogate's value has no meaning
        sample_metrics = {"reward": rewards, "baseline": baselines, **components}
        means = (torch.stack(list(sample_metrics.values())) * sample_weights).sum((1, 2))
        metrics = dict(zip(sample_metrics, copy_to_device(means, device), strict=True))
        return loss, metrics | loss_metrics

    def _compute_rewards(self, batch: Batch, tokens: Tensor) -> tuple[Tensor, Metrics]:
        """Return the weighted sum, and each reward that differs from it, all (images, samples)."""
        scores = self._reward_scorer.score_samples(batch.local_rows, tokens.numpy())
        weights = self._settings.rewards
        total = torch.from_numpy(np.sum([weights[name] * scores[name] for name in scores], axis=0))
        components = {f"reward/{k}": torch.from_numpy(v).float() for k, v in scores.items()}
        return total.float(), {} if list(weights.values()) == [1] else components

    def _compute_baselines(
        self, rewards: Tensor, sample_weights: Tensor, batch: Batch, context: DecoderContext
    ) -> Tensor:
        if self._settings.baseline == "leave_one_out":
            return (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
        if self._settings.baseline == "greedy":
            greedy_tokens, _ = self._generator.generate([context], BeamSearch(1))
            return self._compute_rewards(batch, greedy_tokens.cpu())[0].expand_as(rewards)
        mean_reward = (rewards * sample_weights).sum()
        if self.execution.hardware.world_size > 1:
            mean_reward = mean_reward.to(self.execution.device)
            dist.all_reduce(mean_reward)
        return mean_reward.cpu().expand_as(rewards)


def _merge_duplicate_samples(advantages: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the advantages of an image's identical samples, and replace all but the first by PAD."""
    is_equal = (tokens[:, :, None] == tokens[:, None]).all(3)  # (images, samples, samples)
    merged_advantages = (is_equal[..., None] * advantages[:, None]).sum(2)
    return merged_advantages, tokens.masked_fill(is_equal.tril(-1).any(2, keepdim=True), PAD)


def build_scst_loop(
    context: TrainingContext, scst: ScstParams, epoch_offset: int = 0
) -> TrainingLoop:
    network, dataset, references = context.network, context.dataset, context.inputs.references
    scorer = RewardScorer(
        scst, dataset.corpus, network.vocabulary, dataset.training_rows, references
    )
    objective = SelfCriticalObjective(network, dataset, context.execution, scst, scorer)
    config = replace(
        context.config,
        epoch_offset=epoch_offset,
        validate_initial_weights=True,
        ema_decay=scst.averaging,
    )
    return context.build_loop(Trainer(objective, Schedule(scst.lr, context.total_steps)), config)


def train_scst(
    params: Params,
    xe_model: Model,
    inputs: TrainingInputs,
    hardware: Hardware,
    checkpoint_directory: Path,
) -> TrainingResult:
    xe_model.require_extractor(inputs.store.extractor, "the XE model")
    network = xe_model.network
    context = TrainingContext(network, params, params.scst, inputs, hardware, checkpoint_directory)
    context.check_parity()
    state = build_scst_loop(context, params.scst, xe_model.epoch).run()
    if state.best_epoch:
        context.validator.calibrate_confidences(network)
        log_message(f"Keeping the weights of SCST epoch {state.best_epoch}.")
    elif params.scst.epochs:
        log_message(
            "No SCST epoch exceeded the XE model's validation CIDEr-D, so the XE weights are kept. "
            "A lower scst.lr or a higher validation.patience may help."
        )
    model = replace(xe_model, decoding=params.validation, epoch=xe_model.epoch + state.best_epoch)
    return TrainingResult(model, SelfCriticalObjective.metric_names, state.curve)
