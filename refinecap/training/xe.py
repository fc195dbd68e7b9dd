"""The xe stage: optional tag pre-training, then cross-entropy."""

from dataclasses import replace
from pathlib import Path

from refinecap.console import log_message
from refinecap.datasets.fingerprints import merge_fingerprints
from refinecap.hardware import Hardware
from refinecap.model.storage import Model
from refinecap.params import Params, XeParams
from refinecap.text.vocabulary import Vocabulary
from refinecap.training.context import TrainingContext, TrainingInputs, TrainingResult
from refinecap.training.initialization import initialize_network, load_pretrained_model
from refinecap.training.loop import CurveRow, TrainingLoop
from refinecap.training.objectives import CrossEntropyObjective, TagObjective
from refinecap.training.trainer import Schedule, Trainer


def build_tag_loop(context: TrainingContext, xe: XeParams) -> TrainingLoop:
    schedule = Schedule(xe.lr, xe.tag_epochs * context.epoch_steps, xe.warmup, xe.schedule)
    trainer = Trainer(TagObjective(context.network, context.dataset, context.execution), schedule)
    config = replace(context.config, epoch_count=xe.tag_epochs, early_stopping_patience=None)
    return context.build_loop(trainer, config)


def build_xe_loop(context: TrainingContext, xe: XeParams, epoch_offset: int = 0) -> TrainingLoop:
    objective = CrossEntropyObjective(context.network, context.dataset, context.execution)
    schedule = Schedule(xe.lr, context.total_steps, xe.warmup, xe.schedule)
    config = replace(
        context.config,
        epoch_offset=epoch_offset,
        validate_initial_weights=xe.start_from is not None,
    )
    return context.build_loop(Trainer(objective, schedule, xe.weight_decay), config)


def train_xe(
    params: Params,
    vocabulary: Vocabulary,
    inputs: TrainingInputs,
    hardware: Hardware,
    checkpoint_directory: Path,
) -> TrainingResult:
    pretrained = load_pretrained_model(params, inputs.store)
    network = initialize_network(params, vocabulary, inputs.corpus, inputs.store, pretrained)
    context = TrainingContext(network, params, params.xe, inputs, hardware, checkpoint_directory)
    context.check_parity()
    tag_curve: list[CurveRow] = []
    if params.xe.tag_epochs and params.model.refine:
        tag_curve = build_tag_loop(context, params.xe).run(save_final_checkpoint=True).curve
    state = build_xe_loop(context, params.xe, len(tag_curve)).run()
    context.validator.calibrate_confidences(network)
    log_message(f"Keeping the weights of XE epoch {state.best_epoch}.")
    epoch = len(tag_curve) + state.best_epoch
    training_images = inputs.fingerprints
    if pretrained is not None:
        training_images = merge_fingerprints(training_images, pretrained.training_images)
    model = Model(network, inputs.store.extractor, params.validation, epoch, tuple(training_images))
    return TrainingResult(model, CrossEntropyObjective.metric_names, tag_curve + state.curve)
