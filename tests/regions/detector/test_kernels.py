"""Compare ROI pooling with torchvision, and region selection with the loop-based reference."""

import pytest
import torch
import torchvision.ops

from refinecap.regions.detector.pooling import build_max_table, roi_align, roi_pool
from refinecap.regions.detector.selection import RegionSelector


def generate_boxes(box_count, width, height):
    corners = torch.rand(box_count, 2, 2) * torch.tensor([width, height])
    return corners.sort(dim=1).values.flatten(1)


def generate_pooling_inputs(seed):
    torch.manual_seed(seed)
    height, width, output_size = (int(torch.randint(1, limit, ())) for limit in (70, 70, 15))
    edge_case_boxes = [
        [0, 0, width + 1, height + 1],
        [0.5, 0.5, 0.6, 2.5],
        [width, 0, width + 1, height],
    ]
    boxes = torch.cat([generate_boxes(30, width + 1, height + 1), torch.tensor(edge_case_boxes)])
    return torch.randn(height, width, 3), boxes, output_size


@pytest.mark.parametrize("seed", range(24))
def test_roi_align_matches_torchvision(seed):
    feature_map, boxes, output_size = generate_pooling_inputs(seed)
    stride, sampling_ratio, aligned = 1 + seed % 2, seed % 3, seed % 4 < 2
    nchw_input = feature_map.permute(2, 0, 1)[None]
    expected = torchvision.ops.roi_align(
        nchw_input, [boxes], output_size, 1.0, sampling_ratio, aligned
    )
    actual = roi_align(feature_map, boxes, output_size, stride, sampling_ratio, aligned)
    torch.testing.assert_close(actual, expected[:, :, ::stride, ::stride], atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(24))
def test_roi_pool_matches_torchvision(seed):
    feature_map, boxes, output_size = generate_pooling_inputs(seed)
    expected = torchvision.ops.roi_pool(feature_map.permute(2, 0, 1)[None], [boxes], output_size)
    assert torch.equal(
        roi_pool(build_max_table(feature_map, output_size), boxes, output_size), expected
    )


def generate_proposals(seed):
    torch.manual_seed(seed)
    box_count, class_count = (int(torch.randint(1, limit, ())) for limit in (300, 60))
    boxes = generate_boxes(box_count, 100, 100) + torch.tensor([0, 0, 1, 1]) * (1 + 40 * (seed % 3))
    scores = (torch.randn(box_count, class_count + 1) * (1 + seed % 4)).softmax(1)[:, :-1]
    return boxes, scores, RegionSelector(10, 36, [0.0, 0.2, 0.9][seed // 3 % 3])


@pytest.mark.parametrize("seed", range(30))
def test_selection_matches_per_class_nms(seed):
    pytest.importorskip("detectron2")
    from tests.regions.detector.reference import select_boxes_with_loops

    boxes, scores, selector = generate_proposals(seed)
    expected = select_boxes_with_loops(
        boxes, scores, selector.min_regions, selector.max_regions, selector.min_confidence
    )
    assert all(map(torch.equal, selector.select_boxes(boxes, scores), expected, strict=True))


def test_selection_from_estimates_matches_exact_selection_with_few_recomputations():
    exact_count = total_count = mismatch_count = 0
    for seed in range(30):
        boxes, scores, selector = generate_proposals(seed)
        estimates = scores * (1 + 0.1 * (torch.rand_like(scores) - 0.5))
        requested_indices = []

        def compute_exact_scores(indices, scores=scores, requested_indices=requested_indices):
            requested_indices += indices.tolist()
            return scores[indices]

        expected = selector.select_boxes(boxes, scores)
        actual = selector.select_from_estimates(boxes, estimates, compute_exact_scores)
        assert all(map(torch.equal, actual, expected, strict=False))
        mismatch_count += not torch.equal(
            selector.select_boxes(boxes, estimates).indices, expected.indices
        )
        exact_count += len(requested_indices)
        total_count += len(boxes)
    assert mismatch_count > 10
    assert exact_count < total_count / 2
