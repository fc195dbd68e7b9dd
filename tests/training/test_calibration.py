import numpy as np
import pytest
import torch

from refinecap.decoding.generator import CaptionGenerator
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.training.calibration import fit_calibration
from refinecap.training.xe import train_xe
from tests import toys


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (0.6, -0.5), (0.1, -3), (2, 1)])
def test_fit_recovers_slope_and_intercept(slope, intercept):
    generator = np.random.default_rng(0)
    log_odds = generator.normal(-3, 4, (500, 200))
    labels = generator.random(log_odds.shape) < 1 / (1 + np.exp(-slope * log_odds - intercept))
    assert fit_calibration(log_odds, labels) == pytest.approx((slope, intercept), abs=0.06)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0], [0] * 4, [1] * 4])
def test_extreme_labels_preserve_concept_ranking(labels):
    slope, intercept = fit_calibration(np.array([-90.0, -3, 3, 90]), np.array(labels))
    assert 0 < slope < 2 and abs(intercept) < 1


def test_calibrated_confidences_sum_to_label_count(tmp_path):
    inputs, vocabulary = toys.build_inputs(tmp_path, image_count=600), toys.build_vocabulary()
    params = toys.build_params(xe={"epochs": 1, "batch": 50})
    network = train_xe(params, vocabulary, inputs, toys.CPU, tmp_path).model.network
    rows = inputs.corpus.get_split_rows("val")
    (regions,) = FeatureLoader(inputs.store, toys.DYNAMIC, 0).load_batches([rows])
    labels = torch.tensor(inputs.corpus.compute_concept_labels(vocabulary, rows)).float()

    def compute_loss_and_sum():
        confidences = (
            CaptionGenerator([network], toys.DYNAMIC).encode_with_concepts(regions)[1].confidences
        )
        return torch.nn.functional.binary_cross_entropy(confidences, labels), confidences.sum()

    calibrated_loss, confidence_sum = compute_loss_and_sum()
    assert confidence_sum.item() == pytest.approx(labels.sum().item(), rel=0.1)
    network.head.calibration.copy_(torch.tensor([1.0, 0.0]))
    assert calibrated_loss < compute_loss_and_sum()[0]
