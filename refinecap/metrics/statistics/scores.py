"""Scores as per-image sufficient statistics."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refinecap.metrics.statistics.ngrams import Floats


@dataclass(frozen=True)
class SufficientStatistics:
    """One metric's per-image statistics. They are additive, so any resample can be scored."""

    rows: Floats
    """(images, columns)"""
    compute_score: Callable[[Floats], Floats]
    """Maps row sums of shape (..., columns) to scores of shape (...)."""
    compute_unsmoothed_score: Callable[[Floats], Floats] | None = None
    """For significance tests, which must not measure differences between smoothing terms."""

    def compute_test_score(self, sums: Floats) -> Floats:
        return (self.compute_unsmoothed_score or self.compute_score)(sums)

    @classmethod
    def from_image_scores(cls, scores: Floats) -> SufficientStatistics:
        """Build the statistics of a metric whose corpus score is the mean of `scores`."""
        return cls(np.column_stack([scores, np.ones(len(scores))]), _compute_mean)


def _compute_mean(sums: Floats) -> Floats:
    return sums[..., 0] / sums[..., 1]


@dataclass(frozen=True)
class Scores:
    statistics: dict[str, SufficientStatistics]

    @cached_property
    def corpus(self) -> dict[str, float]:
        return {
            metric: float(statistics.compute_score(statistics.rows.sum(axis=0)))
            for metric, statistics in self.statistics.items()
        }

    @cached_property
    def per_image(self) -> dict[str, Floats]:
        return {
            metric: statistics.compute_score(statistics.rows)
            for metric, statistics in self.statistics.items()
        }
