"""METEOR 1.5 (Denkowski and Lavie, 2014), using pycocoevalcap's jar.

The jar aligns each caption with its references and prints sufficient statistics. The formula from
summed statistics to a score is reimplemented here, so that the bootstrap can score any resample.
"""

import re
from collections.abc import Sequence

import numpy as np

from refinecap.errors import UserError
from refinecap.metrics.java import find_jar_directory, format_disable_hint, run_java
from refinecap.metrics.scorer import Segment
from refinecap.metrics.statistics.ngrams import Floats
from refinecap.metrics.statistics.scores import SufficientStatistics

_MAX_HEAP_OPTION = "-Xmx2G"
_FIELD_SEPARATOR = "|||"
_COUNTS_LINE_PATTERN = re.compile(r"^(?:[\d.E]+ ){22}[\d.E]+(?=\s*$)", re.MULTILINE)

# Output columns of the jar. Slices of width 2 are (candidate, reference).
_LENGTH_COLUMNS = slice(0, 2)
_FUNCTION_WORD_COLUMNS = slice(2, 4)
_STAGE_MATCH_COLUMNS = slice(4, 20)
_CHUNK_COLUMN = 20
_TOTAL_MATCH_COLUMNS = slice(21, 23)
# METEOR's parameters for English. The matcher stages are exact, stem, synonym and paraphrase.
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75


def require_meteor() -> None:
    """Raise UserError if METEOR cannot run, so that the pipeline fails before training."""
    find_jar_directory("METEOR")
    run_java("METEOR", [_MAX_HEAP_OPTION, "-version"], timeout_seconds=60)


def compute_meteor_statistics(segments: Sequence[Segment]) -> SufficientStatistics:
    """Compute one row of counts per segment, in a single JVM run."""
    requests = [_format_request(segment) for segment in segments]
    row_by_request = {request: row for row, request in enumerate(dict.fromkeys(requests))}
    counts = _run_meteor_jar(list(row_by_request))[[row_by_request[key] for key in requests]]
    # A complete match in a single chunk has no fragmentation penalty.
    match_counts = _get_stage_matches(counts).sum(axis=(-3, -2))
    is_complete_match = (match_counts == counts[:, _LENGTH_COLUMNS]).all(axis=-1)
    counts[is_complete_match & (counts[:, _CHUNK_COLUMN] == 1), _CHUNK_COLUMN] = 0
    return SufficientStatistics(counts, _compute_meteor)


def _format_request(segment: Segment) -> str:
    fields = (text.replace(_FIELD_SEPARATOR, "") for text in (*segment.references, segment.caption))
    return f" {_FIELD_SEPARATOR} ".join(["SCORE", *fields])


def _run_meteor_jar(requests: Sequence[str]) -> Floats:
    jar_path = find_jar_directory("METEOR") / "meteor-1.5.jar"
    arguments = [_MAX_HEAP_OPTION, "-jar", str(jar_path), "-", "-", "-stdio", "-l", "en", "-norm"]
    stdin_text = "\n".join(requests) + "\n"
    output = run_java("METEOR", arguments, 300 + len(stdin_text) / 2000, stdin_text)
    lines = _COUNTS_LINE_PATTERN.findall(output)  # JVM warnings may be interleaved
    if len(lines) != len(requests):
        raise UserError(
            f"METEOR returned statistics for {len(lines):,} of {len(requests):,} captions. "
            f"End of its output:\n{output[-500:].strip() or '(empty)'}\n"
            f"Check that `java -version` works, or {format_disable_hint('METEOR')}"
        )
    return np.loadtxt(lines, ndmin=2)


def _get_stage_matches(counts: Floats) -> Floats:
    """Return match counts as (..., stage, content or function word, candidate or reference)."""
    return counts[..., _STAGE_MATCH_COLUMNS].reshape(*counts.shape[:-1], len(_STAGE_WEIGHTS), 2, 2)


def _compute_meteor(counts: Floats) -> Floats:
    word_weights = np.array([_DELTA, 1 - _DELTA])  # content words, function words
    weighted_matches = np.einsum(
        "...tks,t,k->...s", _get_stage_matches(counts), _STAGE_WEIGHTS, word_weights
    )
    function_counts = counts[..., _FUNCTION_WORD_COLUMNS]
    content_counts = counts[..., _LENGTH_COLUMNS] - function_counts
    weighted_lengths = word_weights[0] * content_counts + word_weights[1] * function_counts
    with np.errstate(invalid="ignore"):  # zero matches give 0 / 0, which is mapped to 0
        precision, recall = np.moveaxis(weighted_matches / weighted_lengths, -1, 0)
        f_mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
        fragmentation = counts[..., _CHUNK_COLUMN] / counts[..., _TOTAL_MATCH_COLUMNS].mean(axis=-1)
        return np.nan_to_num(f_mean * (1 - _GAMMA * fragmentation**_BETA))
