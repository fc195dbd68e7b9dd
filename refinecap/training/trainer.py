"""The optimizer step, its learning rate schedule, and the optimizer state for checkpoints."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from refinecap.training.batches import Batch
from refinecap.training.objectives import Metrics, Objective, TagObjective

GRADIENT_NORM = "gradient_norm"
_ADAM_BETAS = (0.9, 0.98)
_ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")
_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Schedule:
    peak_lr: float
    total_steps: int
    warmup_steps: int = 0
    decay: Literal["cosine", "inverse_sqrt", "none"] = "none"

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at the zero-based `step`."""
        if step < self.warmup_steps:
            return self.peak_lr * (step + 1) / self.warmup_steps
        if self.decay == "cosine":
            progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
            return self.peak_lr * (1 + math.cos(math.pi * progress)) / 2
        if self.decay == "inverse_sqrt":
            return self.peak_lr * math.sqrt(max(1, self.warmup_steps) / (step + 1))
        return self.peak_lr


class Trainer:
    def __init__(self, objective: Objective, schedule: Schedule, weight_decay: float = 0.0) -> None:
        self.objective, network = objective, objective.network
        if objective.uses_dropout:
            network.train()
        else:
            network.disable_dropout()
        self._schedule = schedule
        self._hardware = objective.execution.hardware
        self._parameters = {k: v for k, v in network.named_parameters() if v.requires_grad}
        matrices = [weight for weight in self._parameters.values() if weight.ndim > 1]
        vectors = [weight for weight in self._parameters.values() if weight.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": weight_decay},
            {"params": vectors},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=_ADAM_BETAS, weight_decay=0, fused=True)
        self._module: nn.Module = objective
        if self._hardware.world_size > 1:
            self._module = DistributedDataParallel(
                objective,
                forward_sync_buffers=False,
                find_unused_parameters=isinstance(objective, TagObjective)
                or bool(network.extensions),
                gradient_as_bucket_view=True,
            )

    def train_step(self, batch: Batch, global_step: int) -> Metrics:
        """Return this rank's contribution to the objective's metrics, and the gradient norm."""
        metrics = self.compute_gradients(batch)
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM, foreach=True)
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.get_learning_rate(global_step)
        self._optimizer.step()
        return metrics | {GRADIENT_NORM: norm}

    def compute_gradients(self, batch: Batch) -> Metrics:
        hardware = self._hardware
        # Reseed at every step, so that checkpoints need no RNG state.
        if hardware.device.type == "cuda":
            torch.cuda.manual_seed(batch.seed + hardware.rank)
            torch.compiler.cudagraph_mark_step_begin()
        torch.default_generator.manual_seed(batch.seed + hardware.rank)
        self._optimizer.zero_grad()
        with self.objective.execution.activate():
            loss, metrics = self._module(batch)
        # DDP averages gradients across ranks, but the per-rank losses must be summed.
        (loss * hardware.world_size).backward()
        return metrics

    def get_optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": self._optimizer.state[weight][key]
            for name, weight in self._parameters.items()
            if weight in self._optimizer.state
            for key in _ADAM_STATE_KEYS
        }

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        for name, weight in self._parameters.items():
            if f"{name}/step" in state:
                self._optimizer.state[weight] = {
                    key: state[f"{name}/{key}"].to(
                        weight.device, torch.float32 if key == "step" else weight.dtype
                    )
                    for key in _ADAM_STATE_KEYS
                }
