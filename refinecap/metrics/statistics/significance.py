"""Significance test for two systems: a paired bootstrap over images, plus between-seed variance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refinecap.metrics.statistics.ngrams import Floats
from refinecap.metrics.statistics.scores import Scores

SIGNIFICANCE_LEVEL = 0.05
_INDICES_PER_BATCH = 2**19


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    """Each system's corpus score, averaged over its seeds."""
    low: float
    high: float
    """The 95% confidence interval of b - a."""
    p: float
    """Two-sided p-value, at least 1 / (resample_count + 1)."""

    @property
    def is_significant(self) -> bool:
        return self.p < SIGNIFICANCE_LEVEL


def compute_differences(
    a: Sequence[Scores], b: Sequence[Scores], resample_count: int = 10_000, seed: int = 0
) -> dict[str, Difference]:
    """Test each metric. `a` and `b` have one `Scores` per seed, all in the same image order."""
    runs = [*a, *b]
    resampled = _compute_bootstrap_scores(runs, resample_count, np.random.default_rng(seed))
    differences = {}
    for metric, statistics in runs[0].statistics.items():
        observed = np.array(
            [
                run_statistics.compute_test_score(run_statistics.rows.sum(axis=0))
                for run_statistics in (run.statistics[metric] for run in runs)
            ]
        )
        image_count = len(statistics.rows)
        differences[metric] = _estimate_difference(observed, resampled[metric], len(a), image_count)
    return differences


def _compute_bootstrap_scores(
    runs: Sequence[Scores], resample_count: int, rng: np.random.Generator
) -> dict[str, Floats]:
    """Return scores of shape (runs, resample_count) per metric. All runs share the resamples."""
    # Deduplicate by identity: BLEU-1 to 4 share one array.
    rows_by_id = {
        id(statistics.rows): statistics.rows
        for run in runs
        for statistics in run.statistics.values()
    }
    column_offsets = np.cumsum([rows.shape[1] for rows in rows_by_id.values()])[:-1]
    stacked_rows = np.hstack(list(rows_by_id.values()))
    image_count = len(stacked_rows)
    batch_size = max(16, _INDICES_PER_BATCH // image_count)
    sums = np.empty((resample_count, stacked_rows.shape[1]))
    for start in range(0, resample_count, batch_size):
        shape = min(batch_size, resample_count - start), image_count
        resamples = rng.integers(image_count, size=shape)
        image_weights = np.array(
            [np.bincount(indices, minlength=image_count) for indices in resamples], np.float64
        )
        sums[start : start + batch_size] = image_weights @ stacked_rows
    sums_by_id = dict(zip(rows_by_id, np.hsplit(sums, column_offsets), strict=True))
    return {
        metric: np.stack(
            [
                statistics.compute_test_score(sums_by_id[id(statistics.rows)])
                for statistics in (run.statistics[metric] for run in runs)
            ]
        )
        for metric in runs[0].statistics
    }


def _estimate_difference(
    observed: Floats, resampled: Floats, seed_count_a: int, image_count: int
) -> Difference:
    """Compute the interval and p-value of one metric. The first `seed_count_a` runs are A's."""
    runs_a, runs_b = slice(seed_count_a), slice(seed_count_a, None)
    a, b = float(observed[runs_a].mean()), float(observed[runs_b].mean())
    deltas = resampled[runs_b].mean(axis=0) - resampled[runs_a].mean(axis=0)
    bessel_correction = image_count / (image_count - 1)
    image_variance = deltas.var(ddof=1) * bessel_correction

    multi_seed_systems = [runs for runs in (runs_a, runs_b) if len(observed[runs]) > 1]
    # Independent variance components of b - a, as (variance, degrees of freedom).
    components: list[tuple[float, int]] = []
    for runs in multi_seed_systems:
        seed_count = len(observed[runs])
        # A system with one run is assumed to have the other system's between-seed variance.
        weight = 1 / seed_count + (len(multi_seed_systems) == 1)
        components.append((weight * observed[runs].var(ddof=1), seed_count - 1))
        # Both estimates include the seed-by-image interaction variance; subtract it from one.
        interaction = (resampled[runs] - resampled[runs].mean(axis=0)).var(axis=1, ddof=1)
        image_variance -= weight * interaction.sum() / (seed_count - 1) * bessel_correction
    components.append((max(image_variance, 0), image_count - 1))

    total_variance = sum(variance for variance, _ in components)
    min_p_value = 1 / (len(deltas) + 1)
    if total_variance < 1e-24:  # zero up to floating-point error
        return Difference(a, b, b - a, b - a, 1.0 if abs(b - a) < 1e-12 else min_p_value)
    # Welch-Satterthwaite equation.
    effective_dof = 1 / sum((variance / total_variance) ** 2 / dof for variance, dof in components)
    t_values, tail_probabilities = compute_student_t_tails(effective_dof)
    standard_error = np.sqrt(total_variance)
    critical_t = np.interp(SIGNIFICANCE_LEVEL, tail_probabilities[::-1], t_values[::-1])
    margin = standard_error * critical_t
    p_value = max(np.interp(abs(b - a) / standard_error, t_values, tail_probabilities), min_p_value)
    low, high = b - a - margin, b - a + margin
    if not multi_seed_systems:
        # With few matches, as for BLEU-4 on a small set, the normal approximation fails.
        # Use the bootstrap's percentile bounds and p-value where they are more conservative.
        tail_index = int(np.ceil((SIGNIFICANCE_LEVEL / min_p_value - 1) / 2)) - 1
        deltas.sort()
        low, high = min(low, deltas[tail_index]), max(high, deltas[-1 - tail_index])
        tail_count = min((deltas <= 0).sum(), (deltas >= 0).sum())
        p_value = max(p_value, min((2 * tail_count + 1) * min_p_value, 1))
    return Difference(a, b, float(low), float(high), float(p_value))


def compute_student_t_tails(degrees_of_freedom: float) -> tuple[Floats, Floats]:
    """Tabulate t and P(|T| > t). Importing SciPy would take longer than the significance test."""
    t_values = np.concatenate(([0], np.geomspace(1e-3, 1e7, 8000)))
    angles = np.arctan(t_values / np.sqrt(degrees_of_freedom))
    density = np.cos(angles) ** (degrees_of_freedom - 1)  # unnormalized density of the angle
    areas = np.diff(angles) * (density[1:] + density[:-1])
    tail_areas = np.append(np.cumsum(areas[::-1])[::-1], 0)
    return t_values, tail_areas / tail_areas[0]
