"""What the xe and scst stages share: their inputs, their set-up and their result."""

import copy
import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refinecap.decoding.batching import require_same_images
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.files import require_disk_space, write_text
from refinecap.hardware import Hardware, disable_malloc_trim
from refinecap.model.network import RefineCap
from refinecap.model.storage import Model
from refinecap.params import Params, ScstParams, XeParams
from refinecap.regions.store import FeatureStore
from refinecap.text.corpus import Corpus
from refinecap.training.batches import CaptionDataset
from refinecap.training.loop import CurveRow, LoopConfig, TrainingLoop
from refinecap.training.objectives import TagObjective
from refinecap.training.parity import PARITY_IMAGE_COUNT, check_parity
from refinecap.training.trainer import Trainer
from refinecap.training.validation import VALIDATION_METRICS, Validator

# Two checkpoints (during atomic replacement) of 5 times the weights each, plus the model file.
_WEIGHT_COPIES_ON_DISK = 11


@dataclass(frozen=True)
class TrainingInputs:
    store: FeatureStore
    corpus: Corpus
    references: Sequence[Sequence[str]]
    """Each image's untokenized captions, for the validation metrics and text rewards."""
    fingerprints: Sequence[str] = ()
    """Of the training images. The model stores them, so that fine-tuning can avoid a leak."""


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    metric_names: tuple[str, ...]
    curve: list[CurveRow]

    def save(self, model_path: Path, curve_path: Path) -> None:
        self.model.save(model_path)
        buffer = io.StringIO()
        columns = ("epoch", "phase", *self.metric_names, *VALIDATION_METRICS)
        header = dict.fromkeys([*columns, *(name for row in self.curve for name in row)])
        writer = csv.DictWriter(buffer, header, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.curve)
        write_text(curve_path, buffer.getvalue())


class TrainingContext:
    """The network, dataset, loader and validator that the phases of one stage share."""

    def __init__(
        self,
        network: RefineCap,
        params: Params,
        stage_params: XeParams | ScstParams,
        inputs: TrainingInputs,
        hardware: Hardware,
        checkpoint_directory: Path,
    ) -> None:
        require_same_images(inputs.store, inputs.corpus.ids)
        network.require_boxes(inputs.store.has_boxes, inputs.store.path)
        self.inputs = inputs
        weight_bytes = sum(weight.nbytes for weight in network.parameters())
        required_bytes = _WEIGHT_COPIES_ON_DISK * weight_bytes
        require_disk_space(checkpoint_directory, required_bytes, "the training checkpoint")
        disable_malloc_trim()
        self.network, self._checkpoint_directory = network.to(hardware.device), checkpoint_directory
        self.dataset = CaptionDataset(inputs.corpus, network.vocabulary, network.sizes.max_length)
        validation, runtime = params.validation, params.runtime
        self.config = LoopConfig(
            params.seed,
            stage_params.epochs,
            stage_params.batch,
            validation.min_steps,
            runtime.save_seconds,
            validation.patience,
        )
        self.epoch_steps = self.dataset.count_epoch_steps(stage_params.batch, validation.min_steps)
        self.total_steps = stage_params.epochs * self.epoch_steps
        self.execution = Execution.from_hardware(hardware, self.total_steps, runtime.optimize)
        self.loader = FeatureLoader(inputs.store, self.execution, runtime.workers)
        self.loader.preload_to_device()
        self.validator = Validator(
            copy.deepcopy(network),
            self.dataset,
            inputs.references,
            self.loader,
            self.execution,
            validation,
            runtime.images_at_once,
        )

    def check_parity(self) -> None:
        rows = self.dataset.training_rows[:PARITY_IMAGE_COUNT]
        (regions,) = self.loader.load_batches([rows])
        check_parity(self.network, regions, self.execution)

    def build_loop(self, trainer: Trainer, config: LoopConfig) -> TrainingLoop:
        validator = self.validator
        is_tag_phase = isinstance(trainer.objective, TagObjective)
        validate = validator.evaluate_tags if is_tag_phase else validator.evaluate_captions
        return TrainingLoop(
            trainer, config, self.loader, validator.network, validate, self._checkpoint_directory
        )
