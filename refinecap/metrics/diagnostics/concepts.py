"""Precision, recall and calibration of concept confidences, with reference words as labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refinecap.metrics.statistics.ngrams import Floats, Ints

Labels = NDArray[np.bool_]
Confidences = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class CalibrationCurve:
    """Mean confidence, positive-label frequency and sample count of each non-empty bin."""

    confidence: Floats
    frequency: Floats
    count: Ints


def compute_precision_recall(
    confidences: Confidences, labels: Labels, top_k: int = 10
) -> tuple[float, float]:
    """Return mean precision@k and recall@k. Recall skips images with no positive label."""
    top_indices = np.argsort(-confidences, axis=1, kind="stable")[:, :top_k]
    true_positives = np.take_along_axis(labels, top_indices, axis=1).sum(axis=1)
    positive_counts = labels.sum(axis=1)
    has_positives = positive_counts > 0
    recalls = true_positives[has_positives] / positive_counts[has_positives]
    recall = recalls.mean() if has_positives.any() else 0.0
    return float(true_positives.mean() / top_indices.shape[1]), float(recall)


def compute_calibration_curve(
    confidences: Confidences, labels: Labels, bin_count: int = 10
) -> CalibrationCurve:
    """Compute a reliability diagram over `bin_count` equal-width confidence bins."""
    flat_confidences = confidences.ravel().astype(np.float64)
    bin_indices = np.clip((flat_confidences * bin_count).astype(np.int64), 0, bin_count - 1)
    counts = np.bincount(bin_indices, minlength=bin_count)
    is_nonempty = counts > 0
    return CalibrationCurve(
        np.bincount(bin_indices, flat_confidences, bin_count)[is_nonempty] / counts[is_nonempty],
        np.bincount(bin_indices, labels.ravel(), bin_count)[is_nonempty] / counts[is_nonempty],
        counts[is_nonempty],
    )
