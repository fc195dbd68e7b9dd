"""Evaluation of several systems on all metrics, with one JVM run per Java metric."""

import importlib.metadata
import zlib
from collections.abc import Collection, Sequence

from refinecap.console import log_message
from refinecap.errors import UserError
from refinecap.metrics.inputs.results import ReferenceImage, Results
from refinecap.metrics.meteor import compute_meteor_statistics
from refinecap.metrics.names import (
    BLEU_ORDERS,
    DEFAULT_METRICS,
    NATIVE_METRICS,
    expand_metric_names,
)
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.spice import compute_spice_statistics
from refinecap.metrics.statistics.scores import Scores, SufficientStatistics
from refinecap.metrics.tokenizers.language import ENGLISH, detect_language
from refinecap.metrics.tokenizers.selection import detect_tokenizer

_JAVA_METRICS = {"METEOR": compute_meteor_statistics, "SPICE": compute_spice_statistics}
_ENGLISH_RESOURCES = {
    "METEOR": "uses English stems, synonyms and word boundaries",
    "SPICE": "uses an English parser",
}
_TOKENIZER_LABELS = {"ptb": "ptb3.4.1-raw", "ptb-normalized": "ptb3.4.1"}
_SIGNATURE_FIELDS = {
    "BLEU": "bleu:closest",
    "METEOR": "meteor:1.5-en",
    "ROUGE-L": "rouge:beta1.2",
    "CIDEr-D": "cider:d-corpus",
    "SPICE": "spice:1.0",
}


def evaluate_systems(
    systems: Sequence[tuple[Scorer, Sequence[str]]], metrics: Collection[str] | None = None
) -> list[Scores]:
    """Score each (scorer, raw captions) pair. A skipped metric is absent from the result.

    A Java metric that fails is logged and skipped. The error is raised instead if that metric is
    the only one requested, or if it is METEOR and `metrics` is not None. The Java metrics are
    also skipped if the references are not in English.
    """
    names = expand_metric_names(tuple(DEFAULT_METRICS if metrics is None else metrics))
    native_metrics = {_get_metric_family(name) for name in names} & set(NATIVE_METRICS)
    tokenized = [(scorer, scorer.tokenize(captions)) for scorer, captions in systems]
    system_statistics = [
        scorer.score_tokens(tokens, native_metrics).statistics for scorer, tokens in tokenized
    ]
    if "CIDEr-D" in names and any(len(tokens) == 1 for _, tokens in tokenized):
        log_message("CIDEr-D is always 0 on a single image, because every IDF weight is 0.")

    for name, compute_statistics in _JAVA_METRICS.items():
        if name not in names or not systems:
            continue
        if any(scorer.language not in (ENGLISH, None) for scorer, _ in systems):
            reason = f"The references are not in English, and {name} {_ENGLISH_RESOURCES[name]}."
            if len(names) == 1:
                raise UserError(f"{reason} Use --metrics {','.join(NATIVE_METRICS)}.")
            log_message(f"Skipping {name}. {reason}")
            continue
        segments = [
            segment for scorer, tokens in tokenized for segment in scorer.build_segments(tokens)
        ]
        log_message(f"Running {name} in Java on {len(segments):,} captions.")
        try:
            combined = compute_statistics(segments)
        except UserError as error:
            if len(names) == 1 or (name == "METEOR" and metrics is not None):
                raise
            log_message(f"Skipping {name}. {error}")
            continue
        offset = 0
        for statistics, (_, tokens) in zip(system_statistics, tokenized, strict=True):
            rows = combined.rows[offset : offset + len(tokens)]
            statistics[name] = SufficientStatistics(rows, combined.compute_score)
            offset += len(tokens)
    return [
        Scores({name: statistics[name] for name in names if name in statistics})
        for statistics in system_statistics
    ]


def build_signature(scorer: Scorer, metric_names: Collection[str]) -> str:
    """Identify the references and metric settings; scores with equal signatures are comparable."""
    reference_counts = sorted({len(references) for references in scorer.reference_tokens})
    min_count, max_count = reference_counts[0], reference_counts[-1]
    fields = [
        f"images:{len(scorer.reference_tokens)}",
        f"nrefs:{min_count}" + (f"-{max_count}" if max_count > min_count else ""),
        f"refs:{compute_reference_checksum(scorer)}",
        f"tok:{_TOKENIZER_LABELS.get(scorer.tokenizer, scorer.tokenizer)}",
        "case:lc",
        *dict.fromkeys(_SIGNATURE_FIELDS[_get_metric_family(name)] for name in metric_names),
        f"refinecap:{importlib.metadata.version('refinecap')}",
    ]
    return "|".join(fields)


def compute_reference_checksum(scorer: Scorer) -> str:
    """Return the CRC-32 of the tokenized references in hexadecimal, independent of their order."""
    image_lines = sorted(
        "\t".join(sorted(map(" ".join, references))) for references in scorer.reference_tokens
    )
    checksum = zlib.crc32("\n".join(image_lines).encode(errors="replace"))
    return f"{checksum:08x}"


def resolve_tokenizer(
    tokenizer: str, images: Sequence[ReferenceImage], systems: Sequence[Results]
) -> str:
    """Replace "auto" by the tokenizer for the references of all splits, as the pipeline does."""
    if tokenizer != "auto":
        return tokenizer
    references = [text for image in images for text in image.captions]
    selected = detect_tokenizer(references)
    for results in systems:
        if (
            selected != "char"
            and detect_tokenizer(text for _, text in results.captions) == "char"
            # Against references in another script, such captions correctly match nothing.
            and detect_tokenizer("".join(text.split()) for text in references) == "char"
            and detect_language(references) not in (ENGLISH, None)
        ):
            raise UserError(
                f"{results.source} has no spaces between words, but the references do, so no word "
                "would match. Segment the captions like the references, or pass --tokenizer char."
            )
    return selected


def _get_metric_family(name: str) -> str:
    return "BLEU" if name in BLEU_ORDERS else name
