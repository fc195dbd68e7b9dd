import random

import numpy as np
import pytest

from refinecap.predictions import Predictions
from refinecap.report.charts import Axis
from refinecap.report.curves import build_calibration_chart, build_training_charts, read_curves
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import SPECIAL_TOKENS, Vocabulary


def test_axis_spans_values_with_bounded_tick_count_and_exact_labels():
    rng = random.Random(0)
    for _ in range(2000):
        mean, std = rng.choice([0, 1, -3, 250]), rng.choice([0, 1e-9, 1e-3, 0.3, 1e4])
        values = [round(rng.gauss(mean, std), rng.choice([1, 12])) for _ in range(3)]
        axis = Axis.from_values("", values)
        assert 2 <= len(axis.ticks) <= 8
        assert all(0 <= axis.to_pixel(value, 0, 100) <= 100 for value in values)
        assert [float(axis.format_tick(tick)) for tick in axis.ticks] == pytest.approx(axis.ticks)


def test_integer_ticks_have_no_fractional_step():
    assert Axis.from_values("", [3], integer_ticks=True).ticks == (3, 4)
    assert Axis.from_values("", [1, 23], integer_ticks=True).ticks == (0, 5, 10, 15, 20, 25)


def test_read_curves_skips_empty_and_non_finite_cells(tmp_path):
    (tmp_path / "curve.csv").write_text("epoch,phase,loss\n1,xe,\n2,xe,nan\n3,xe,0\n4,xe,inf\n")
    assert read_curves([tmp_path / "curve.csv"]) == {("xe", "loss"): [(3, 0)]}


def test_calibration_excludes_images_without_references():
    references = [[["dog"]]] * 15 + [[["cat"]]] * 5 + [[]] * 20
    corpus = Corpus.from_words(range(40), ["test"] * 40, references)
    vocabulary = Vocabulary((*SPECIAL_TOKENS, "cat", "dog"), ("dog", "cat"))
    zeros, confidences = np.zeros((40, 2), int), np.tile([0.85, 0.15], (40, 1))
    predictions = Predictions(
        list(range(40)), vocabulary, zeros, zeros[:, 0], zeros, confidences, zeros
    )
    [line] = build_calibration_chart("test", corpus, {"xe": predictions}).lines
    np.testing.assert_allclose(line.points, [[0.15, 0.25], [0.85, 0.75]])


def test_each_auxiliary_loss_and_reward_has_a_chart(tmp_path):
    (tmp_path / "curve.csv").write_text(
        "epoch,phase,loss/tags,reward/BLEU-4\n1,xe,0.5,\n2,scst,0.4,0.2\n"
    )
    charts = build_training_charts(read_curves([tmp_path / "curve.csv"]))
    assert {chart.title: [line.points for line in chart.lines] for chart in charts} == {
        "Auxiliary loss: tags": [[(1, 0.5)], [(2, 0.4)]],
        "Reward: BLEU-4": [[(2, 0.2)]],
    }
