import json

import numpy as np
import pytest

from refinecap.errors import UserError
from refinecap.metrics.diagnostics.chair import InstanceAnnotations
from refinecap.metrics.diagnostics.concepts import (
    compute_calibration_curve,
    compute_precision_recall,
)
from refinecap.metrics.tokenizers.ptb import tokenize

CATEGORIES = ["person", "dog", "hot dog", "cat", "orange", "bear", "teddy bear", "train", "bus"]


@pytest.fixture
def instances(tmp_path):
    content = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(CATEGORIES)],
        "images": [{"id": 1, "file_name": "one.jpg"}, {"id": 2, "file_name": "two.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[0, 0]]}],
    }
    (tmp_path / "instances_val.json").write_text(json.dumps(content))
    (tmp_path / "captions_val.json").write_text("{}")
    return InstanceAnnotations(sorted(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("caption", "expected_categories"),
    [
        ("Two women's puppies eat hot dogs", ["person", "dog", "hot dog"]),
        ("A baby bear and a baby with teddy bears", ["bear", "person", "teddy bear"]),
        ("An orange cat near an orange", ["cat", "orange"]),
        ("Buses and a passenger train by the train tracks", ["bus", "train"]),
        ("A pizza", []),
    ],
)
def test_find_mentions_returns_categories(instances, caption, expected_categories):
    assert instances.find_mentions(tokenize(caption)) == expected_categories


def test_chair_counts_objects_absent_from_annotations_and_references(instances):
    captions = map(tokenize, ["a man with a dog", "a cat on a bus with a cat", "a bear"])
    references = [[tokenize(text)] for text in ("a boy", "a bus", "sky")]
    scores = instances.compute_chair(["one.jpg", 2, 3], list(captions), references)
    assert scores == {"CHAIRs": 1 / 2, "CHAIRi": 2 / 5}
    assert instances.compute_chair([3], [["bear"]], [[]]) == {}


def test_annotations_without_categories_raise_user_error(tmp_path):
    (tmp_path / "captions.json").write_text('{"images": [], "annotations": []}')
    with pytest.raises(UserError, match=r"captions\.json.*'categories' is missing"):
        InstanceAnnotations([tmp_path / "captions.json"])


def test_concept_precision_and_recall_use_top_k():
    labels = np.array([[1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]], dtype=bool)
    assert labels.astype(int).tolist() == [[1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]]
    confidences = np.array([[0.9, 0.1, 0.8, 0.2], [0.9, 0.8, 0.1, 0.2], [0.5, 0.5, 0.5, 0.5]])
    assert compute_precision_recall(confidences, labels, 2) == pytest.approx(
        (3 / 6, (2 / 3 + 1) / 2)
    )
    assert compute_precision_recall(confidences, labels, 10) == pytest.approx((4 / 12, 1))


def test_calibration_curve_omits_empty_bins():
    confidences, labels = np.array([[0.0, 0.2, 0.8, 1.0]]), np.array([[0, 1, 1, 1]], bool)
    curve = compute_calibration_curve(confidences, labels, bin_count=4)
    assert curve.confidence == pytest.approx([0.1, 0.9])
    assert curve.frequency == pytest.approx([0.5, 1])
    assert curve.count.tolist() == [2, 2]
