"""Validation during training, with the same decoder and scorer as the final evaluation."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from refinecap.decoding.batching import map_batches, select_batch_size
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.engine.forward import compute_caption_logits
from refinecap.engine.packing import PackedCaptions, copy_to_device
from refinecap.formats import Array
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.tokenizers.selection import detect_tokenizer
from refinecap.model.network import DecoderContext, RefineCap, RegionBatch
from refinecap.model.refinement import EvidenceHead, compute_concept_losses
from refinecap.params import DecodeParams
from refinecap.text.vocabulary import PAD
from refinecap.training.batches import CaptionDataset
from refinecap.training.calibration import fit_calibration

VALIDATION_METRICS = ("val_loss", "CIDEr-D", "BLEU-1", "BLEU-4")
_MAX_CALIBRATION_IMAGES = 2000
_LOSS_BATCH_SIZE = 50  # the logits of an image's references need far more memory than its beams


class Validator:
    def __init__(
        self,
        network: RefineCap,
        dataset: CaptionDataset,
        references: Sequence[Sequence[str]],
        loader: FeatureLoader,
        execution: Execution,
        settings: DecodeParams,
        batch_size: int | None,
    ) -> None:
        self.network = network
        """The evaluated network. The training loop loads the current or EMA weights into it."""
        self._dataset, self._rows = dataset, dataset.corpus.get_split_rows("val")
        tokenizer = detect_tokenizer(chain.from_iterable(references))  # one choice for all splits
        self._scorer = Scorer([references[row] for row in self._rows], tokenizer)
        self._generator = CaptionGenerator([network], execution)
        self._strategy = BeamSearch(settings.beam, settings.length_penalty)
        self._map_batches = partial(
            map_batches,
            rows=self._rows,
            loader=loader,
            execution=execution,
            batch_size=select_batch_size(execution, settings.beam, batch_size),
            label="validating",
        )
        self._compute_token_losses = execution.compile_function(self._compute_token_losses_eager)

    def evaluate_captions(self) -> dict[str, float]:
        self._generator.sync_weights()
        tokens, losses, token_counts = self._map_batches(self._evaluate_batch)
        captions = [self.network.vocabulary.decode(caption) for caption in tokens.tolist()]
        scores = self._scorer.score(captions, ("BLEU", "CIDEr-D")).corpus
        loss = float(losses.sum() / max(1, token_counts.sum()))
        return {"val_loss": loss} | {name: scores[name] for name in VALIDATION_METRICS[1:]}

    def evaluate_tags(self) -> dict[str, float]:
        def compute_tag_losses(rows: Array, regions: RegionBatch) -> Sequence[Tensor]:
            labels = copy_to_device(self._dataset.get_concept_labels(rows), regions.features.device)
            (context,) = self._generator.encode_images(regions)
            return [compute_concept_losses(context.head_state, labels)]

        self._generator.sync_weights()
        return {"val_loss": float(self._map_batches(compute_tag_losses)[0].mean())}

    def calibrate_confidences(self, network: RefineCap) -> None:
        """Fit the trained `network`'s Platt scaling to the validation split's concept labels."""

        def compute_log_odds(_: Array, regions: RegionBatch) -> Sequence[Tensor]:
            return [self._generator.encode_images(regions)[0].head_state["concept_logits"]]

        if isinstance(network.head, EvidenceHead):
            self.network.load_state_dict(network.state_dict())
            self._generator.sync_weights()
            rows = self._rows[:: 1 + len(self._rows) // _MAX_CALIBRATION_IMAGES]
            (log_odds,) = self._map_batches(compute_log_odds, rows=rows)
            coefficients = fit_calibration(log_odds, self._dataset.get_concept_labels(rows).numpy())
            network.head.calibration.copy_(torch.tensor(coefficients))

    @torch.no_grad()
    def _evaluate_batch(self, rows: Array, regions: RegionBatch) -> Sequence[Tensor]:
        execution = self._generator.execution
        contexts = self._generator.encode_images(regions)
        tokens, _ = self._generator.generate(contexts, self._strategy)
        losses, targets = [], self._dataset.get_targets(rows)
        for start in range(0, len(rows), _LOSS_BATCH_SIZE):
            chunk = slice(start, start + _LOSS_BATCH_SIZE)
            context = tree_map_only(Tensor, partial(_slice_batch, chunk), contexts[0])
            captions = PackedCaptions.from_tokens(targets[chunk], execution.rounding)
            with execution.activate():
                token_losses = self._compute_token_losses(context, captions.to(execution.device))
                losses.append(token_losses.sum(1))
        return tokens[:, 0], torch.cat(losses), (targets != PAD).sum((1, 2))

    def _compute_token_losses_eager(
        self, context: DecoderContext, captions: PackedCaptions
    ) -> Tensor:
        network, optimize = self._generator.networks[0], self._generator.execution.optimize
        logits, _ = compute_caption_logits(network, context, captions, optimize)
        log_probs = logits.gather_log_probs(captions.targets)
        return captions.packing.unpack(-log_probs * (captions.targets != PAD))


def _slice_batch(chunk: slice, tensor: Tensor) -> Tensor:
    return tensor[chunk]
