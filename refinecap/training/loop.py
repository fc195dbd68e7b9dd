"""The training loop: epochs, validation, early stopping, checkpointing and resumption."""

import math
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refinecap.console import log_message, track_progress
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.errors import UserError
from refinecap.formats import Format
from refinecap.model.network import RefineCap
from refinecap.model.storage import convert_to_array, migrate_weight_name
from refinecap.training.batches import shard_batches
from refinecap.training.interrupts import SignalHandler, TrainingInterrupt
from refinecap.training.trainer import GRADIENT_NORM, Trainer

RESUME_FORMAT = Format("resume", 2, "Delete it, and `dvc repro` restarts this training phase.")

# Reading the loss synchronizes with the GPU, and polling for signals synchronizes all ranks.
_SYNC_INTERVAL_STEPS = 20
_DIVERGENCE_FACTOR = 1.25

CurveRow = dict[str, float | str]
StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class LoopConfig:
    seed: int
    epoch_count: int
    batch_size: int
    min_steps: int
    checkpoint_interval_seconds: float
    early_stopping_patience: int | None = None
    """None disables early stopping and keeps the last epoch's weights instead of the best."""
    ema_decay: float = 0.0
    """If nonzero, an exponential moving average of the weights is validated and kept."""
    epoch_offset: int = 0
    """The epoch number of the initial weights in the curve."""
    validate_initial_weights: bool = False
    """Validate before the first epoch, so the initial weights can be selected as the best."""


@dataclass
class TrainingState:
    """The resumable loop state. The field names are keys in the checkpoint header."""

    epoch: int = 0
    """The number of completed epochs."""
    step: int = 0
    """The number of completed steps in the current epoch."""
    sums: dict[str, float] = field(default_factory=dict)
    """The sum of each of the objective's metrics over those steps."""
    best_epoch: int = 0
    best_score: float | None = None
    curve: list[CurveRow] = field(default_factory=list)


class TrainingLoop:
    def __init__(
        self,
        trainer: Trainer,
        config: LoopConfig,
        loader: FeatureLoader,
        eval_network: RefineCap,
        validate: Callable[[], dict[str, float]],
        checkpoint_directory: Path,
    ) -> None:
        """`validate` evaluates `eval_network`, a separate copy of the trained network."""
        self._trainer, self._config, self._loader = trainer, config, loader
        self._objective, self._validate = trainer.objective, validate
        self._network, self._eval_network = trainer.objective.network, eval_network
        self._hardware = trainer.objective.execution.hardware
        self._checkpoint_path = checkpoint_directory / f"{self._objective.phase}.safetensors"
        self._signal_handler = SignalHandler()
        self._last_checkpoint_time = time.monotonic()
        self.state = TrainingState()
        self._best_weights = _clone_state_dict(self._network)
        eval_network.load_state_dict(self._best_weights)

    def run(self, save_final_checkpoint: bool = False) -> TrainingState:
        """Train, then load the selected epoch's weights into the network."""
        if self._checkpoint_path.exists():
            self._load_checkpoint()
        state, config = self.state, self._config
        with self._signal_handler.defer_signals():
            try:
                if config.validate_initial_weights and not state.curve:
                    self._finish_epoch(0)
                while state.epoch < config.epoch_count and not self._should_stop_early():
                    self.train_epoch()
                    self._finish_epoch(state.epoch + 1)
                    self._poll_signals_and_checkpoint()
                if save_final_checkpoint:  # lets a run that resumes a later phase skip this one
                    self._save_checkpoint()
            except TrainingInterrupt:
                self._save_checkpoint()
                raise UserError(
                    "Training interrupted and checkpoint saved. Run `dvc repro` to resume."
                ) from None
        if state.epoch < config.epoch_count:
            log_message(
                f"Stopping early: {config.early_stopping_patience} epochs without a better "
                "validation CIDEr-D."
            )
        self._network.load_state_dict(self._best_weights)
        return state

    def train_epoch(self) -> None:
        state, config, objective = self.state, self._config, self._objective
        seed = [config.seed, zlib.crc32(objective.phase.encode()), state.epoch]
        batches = objective.dataset.sample_epoch_batches(config.batch_size, config.min_steps, seed)
        seeds = np.random.default_rng([*seed, 1]).integers(2**62, size=len(batches)).tolist()
        remaining = batches[state.step :], seeds[state.step :]
        shards = shard_batches(*remaining, config.batch_size, self._loader, objective.execution)
        label = f"{objective.phase} {state.epoch + 1}/{config.epoch_count}"
        is_single_cpu = self._hardware.world_size == 1 and self._hardware.device.type == "cpu"
        sync_interval = 1 if is_single_cpu else _SYNC_INTERVAL_STEPS
        pending_metrics: list[Tensor] = []
        with track_progress(None, label, "steps", len(batches), state.step) as progress_bar:
            for batch in shards:
                global_step = state.epoch * len(batches) + state.step
                metrics = self._trainer.train_step(batch, global_step)
                # Stacking also copies them out of a CUDA graph's buffers.
                pending_metrics.append(torch.stack([value.float() for value in metrics.values()]))
                self._update_ema(global_step)
                state.step += 1
                progress_bar.update()
                if state.step % sync_interval == 0 or state.step == len(batches):
                    self._flush_metrics(list(metrics), pending_metrics)
                    self._poll_signals_and_checkpoint()

    def _flush_metrics(self, names: list[str], pending_metrics: list[Tensor]) -> None:
        state = self.state
        metrics = np.sum(self._hardware.all_gather(torch.stack(pending_metrics).tolist()), axis=0)
        pending_metrics.clear()
        self._require_finite(metrics.sum())
        # Accumulate step by step, so that a resumed run has identical rounding.
        for step_metrics in metrics.tolist():
            for name, value in zip(names, step_metrics, strict=True):
                if name != GRADIENT_NORM:
                    state.sums[name] = state.sums.get(name, 0) + value

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            section = "scst" if self._objective.phase == "scst" else "xe"
            raise UserError(
                f"The {self._objective.phase} loss became NaN or infinite in epoch "
                f"{self.state.epoch + 1}, and no model was written. Lower {section}.lr."
            )

    @torch.no_grad()
    def _update_ema(self, global_step: int) -> None:
        if self._config.ema_decay:
            # Warm up the decay to reduce the bias toward the initial weights.
            decay = min(self._config.ema_decay, (1 + global_step) / (10 + global_step))
            averages = list(self._eval_network.parameters())
            weights = list(self._network.parameters())
            torch._foreach_lerp_(averages, weights, 1 - decay)  # type: ignore[arg-type]
            for average, buffer in zip(
                self._eval_network.buffers(), self._network.buffers(), strict=True
            ):
                average.copy_(buffer)

    def _finish_epoch(self, epoch: int) -> None:
        state, config = self.state, self._config
        if not config.ema_decay:
            self._eval_network.load_state_dict(self._network.state_dict())
        if self._hardware.world_size > 1:  # batch statistics differ by rank, and rank 0's are saved
            for buffer in self._eval_network.buffers():
                torch.distributed.broadcast(buffer, 0)
        with self._signal_handler.allow_interrupt():
            validation_metrics = self._validate()
        self._require_finite(validation_metrics["val_loss"])
        training_metrics = {name: total / state.step for name, total in state.sums.items()}
        metrics = training_metrics | validation_metrics
        log_message(f"  epoch {epoch}: " + ", ".join(f"{k} {v:.4f}" for k, v in metrics.items()))
        row: CurveRow = {"epoch": config.epoch_offset + epoch, "phase": self._objective.phase}
        state.curve.append(row | {name: round(value, 5) for name, value in metrics.items()})
        self._require_no_divergence(epoch, metrics)
        score = validation_metrics.get("CIDEr-D", 0.0)
        keep_last = config.early_stopping_patience is None
        # A best score of 0 is always replaced, so such epochs never trigger early stopping.
        if keep_last or not state.best_score or score > state.best_score:
            state.best_epoch, state.best_score = epoch, score
            self._best_weights = _clone_state_dict(self._eval_network)
        state.epoch, state.step, state.sums = epoch, 0, {}

    def _require_no_divergence(self, epoch: int, metrics: dict[str, float]) -> None:
        """Overfitting raises only the validation loss; divergence raises the training loss too."""
        if self._objective.phase != "xe" or "loss" not in metrics:
            return
        reference_loss = math.log(len(self._network.vocabulary))  # of a uniform guess
        if self._config.validate_initial_weights:
            reference_loss = max(reference_loss, float(self.state.curve[0]["val_loss"]))
        if min(metrics["loss"], metrics["val_loss"]) > _DIVERGENCE_FACTOR * reference_loss:
            raise UserError(
                f"XE diverged in epoch {epoch}: the training loss is {metrics['loss']:.2f} and the "
                f"validation loss {metrics['val_loss']:.2f}, against {reference_loss:.2f} without "
                "training. No model was written. Lower xe.lr."
            )

    def _should_stop_early(self) -> bool:
        patience = self._config.early_stopping_patience
        return patience is not None and self.state.epoch - self.state.best_epoch >= patience

    def _poll_signals_and_checkpoint(self) -> None:
        if any(self._hardware.all_gather(self._signal_handler.pending)):
            raise TrainingInterrupt
        elapsed_seconds = time.monotonic() - self._last_checkpoint_time
        if elapsed_seconds >= self._config.checkpoint_interval_seconds:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        if self._hardware.is_main_process:
            groups = {
                "weights": self._network.state_dict(),
                "average": self._eval_network.state_dict() if self._config.ema_decay else {},
                "best": self._best_weights,
                "moments": self._trainer.get_optimizer_state(),
            }
            arrays = {
                f"{group}:{name}": convert_to_array(tensor)
                for group, tensors in groups.items()
                for name, tensor in tensors.items()
            }
            header = {"progress": asdict(self.state)}
            RESUME_FORMAT.write_arrays(self._checkpoint_path, arrays, header)
        self._last_checkpoint_time = time.monotonic()

    def _load_checkpoint(self) -> None:
        arrays, header = RESUME_FORMAT.read_arrays(self._checkpoint_path)
        groups: dict[str, StateDict] = {"weights": {}, "average": {}, "best": {}, "moments": {}}
        for key, array in arrays.items():
            group, name = key.split(":", 1)
            groups[group][migrate_weight_name(name, header["version"])] = torch.tensor(array)
        self._network.load_state_dict(groups["weights"])
        self._eval_network.load_state_dict(groups["average"] or groups["weights"])
        self._best_weights = groups["best"]
        self._trainer.load_optimizer_state(groups["moments"])
        self.state = state = TrainingState(**header["progress"])
        if header["version"] == 1:  # stored the sums without names
            state.sums = dict(
                zip(self._objective.metric_names, header["progress"]["sums"], strict=False)
            )
        log_message(
            f"Resuming {self._objective.phase} after {state.epoch} epochs and {state.step} steps."
        )


def _clone_state_dict(network: RefineCap) -> StateDict:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}
