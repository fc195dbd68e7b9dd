from statistics import NormalDist

import numpy as np
import pytest

from refinecap.metrics.scorer import Scorer
from refinecap.metrics.statistics.scores import Scores, SufficientStatistics
from refinecap.metrics.statistics.significance import compute_differences, compute_student_t_tails


def build_scores(*runs):
    return [
        Scores({"score": SufficientStatistics.from_image_scores(np.asarray(run, float))})
        for run in runs
    ]


def compare_scores(a, b, resample_count=4000, seed=0):
    return compute_differences(build_scores(*a), build_scores(*b), resample_count, seed)["score"]


@pytest.mark.parametrize(
    ("degrees_of_freedom", "critical_t"),
    [(1, 12.7062), (2, 4.3027), (4, 2.7764), (30, 2.0423), (1e5, 1.96)],
)
def test_student_t_tails_match_published_critical_values(degrees_of_freedom, critical_t):
    assert np.interp(critical_t, *compute_student_t_tails(degrees_of_freedom)) == pytest.approx(
        0.05, abs=1e-5
    )


def test_single_seed_matches_paired_t_test():
    rng = np.random.default_rng(0)
    a = rng.gamma(2, size=400)
    b = a + rng.normal(0.02, 0.3, size=400)
    difference = compare_scores([a], [b], 20_000)
    expected_distribution = NormalDist((b - a).mean(), (b - a).std(ddof=1) / 20)
    assert (difference.a, difference.b) == pytest.approx((a.mean(), b.mean()))
    expected_interval = expected_distribution.inv_cdf(0.025), expected_distribution.inv_cdf(0.975)
    assert (difference.low, difference.high) == pytest.approx(expected_interval, abs=2e-3)
    assert difference.p == pytest.approx(2 * expected_distribution.cdf(0), abs=0.03)
    assert compare_scores([a], [b]) == compare_scores([a], [b]) != compare_scores([a], [b], seed=1)


def test_seed_variance_only_matches_two_sample_t_test():
    image_scores = np.random.default_rng(0).gamma(2, size=50)
    seed_offsets = np.array([[-0.01], [0], [0.01]])
    difference = compare_scores(image_scores + seed_offsets, image_scores + seed_offsets + 0.02)
    margin = 2.7764 * 0.01 * np.sqrt(2 / 3)  # critical t at 4 degrees of freedom
    assert (difference.low, difference.high) == pytest.approx(
        (0.02 - margin, 0.02 + margin), abs=1e-5
    )
    assert not difference.is_significant
    assert compare_scores([image_scores], [image_scores + 0.02]).is_significant


def test_identical_systems_have_zero_difference():
    difference = compare_scores([[1, 2, 4]], [[1, 2, 4]])
    assert (difference.low, difference.high, difference.p) == (0, 0, 1)


@pytest.mark.parametrize(
    ("seed_counts", "seed_std", "image_std"),
    [((1, 1), 0, 0.3), ((3, 3), 0.1, 0.3), ((3, 3), 0, 0.5), ((3, 1), 0.1, 0)],
)
def test_false_positive_rate_matches_significance_level(seed_counts, seed_std, image_std):
    rng = np.random.default_rng(0)
    trial_count, image_count, rejection_count = 800, 60, 0
    for trial in range(trial_count):
        image_effects = rng.gamma(2, 0.5, image_count)
        a, b = (
            image_effects
            + rng.normal(0, image_std, image_count)  # system-by-image interaction
            + rng.normal(0, seed_std, (seed_count, 1))
            + rng.normal(0, 0.3, (seed_count, image_count))
            for seed_count in seed_counts
        )
        difference = compare_scores(a, b, 200, trial)
        assert difference.is_significant == (difference.low > 0 or difference.high < 0)
        rejection_count += difference.is_significant
    assert 0.03 <= rejection_count / trial_count <= 0.07


def test_single_match_is_not_significant():
    scorer = Scorer([[f"a dog of kind {index} runs far"] for index in range(30)])
    a = [f"a dog of some {index} runs far" for index in range(30)]
    b = ["a dog of kind 0 sits", *a[1:]]
    difference = compute_differences([scorer.score(a)], [scorer.score(b)], 1000)["BLEU-4"]
    assert difference.b > 100 * difference.a
    assert difference.p > 0.5


def test_coco_difference_is_significant_only_between_systems(coco_captions):
    scorer = Scorer(coco_captions["references"][:2000])
    first_run, second_run, better_run = (
        [scorer.score(coco_captions[name][:2000])] for name in ("sampled-1", "sampled-2", "puret")
    )
    assert not any(
        difference.is_significant
        for difference in compute_differences(first_run, second_run, 1000).values()
    )
    assert all(
        difference.low > 0
        for difference in compute_differences(first_run, better_run, 1000).values()
    )


def test_two_zero_bleu_scores_do_not_differ():
    scorer = Scorer([["a red bus waits at the stop"]] * 30)
    a, b = (scorer.score([caption] * 30) for caption in ("stop the bus red", "a red bus turns"))
    differences = compute_differences([a], [b], 200)
    assert (differences["BLEU-4"].p, differences["BLEU-4"].high) == (1, 0)
    assert differences["BLEU-3"].is_significant
