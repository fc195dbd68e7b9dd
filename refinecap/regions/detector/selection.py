"""Select regions from proposals by per-class NMS and a threshold, as in Anderson et al. (2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

_NMS_IOU_THRESHOLD = 0.3
_INITIAL_TOP_K = 512


class Selection(NamedTuple):
    """Selected proposals, sorted by descending confidence."""

    indices: Tensor
    confidences: Tensor
    classes: Tensor


@dataclass(frozen=True)
class RegionSelector:
    min_regions: int
    max_regions: int
    min_confidence: float

    def select_boxes(self, boxes: Tensor, scores: Tensor) -> Selection:
        """Take CPU `boxes` (proposals, 4) and `scores` (proposals, classes) without the background.

        A box's confidence is its highest score among the classes in which NMS keeps it. Only a
        higher score suppresses a lower one, so the top-k (box, class) pairs determine the result.
        """
        flat_scores, class_count, top_k = scores.flatten(), scores.shape[1], _INITIAL_TOP_K
        while True:
            cutoff = flat_scores.topk(min(top_k, len(flat_scores)), sorted=False).values.min()
            pairs = (flat_scores >= cutoff).nonzero()[:, 0]
            pairs = pairs[flat_scores[pairs].argsort(descending=True, stable=True)]
            # Use ranks as scores to avoid ties, and float64 because `batched_nms` separates the
            # classes by large coordinate offsets.
            ranks = -torch.arange(len(pairs), dtype=torch.float64)
            pair_boxes, pair_classes = boxes.double()[pairs // class_count], pairs % class_count
            kept_pairs = pairs[batched_nms(pair_boxes, ranks, pair_classes, _NMS_IOU_THRESHOLD)]
            _, first_indices = np.unique((kept_pairs // class_count).numpy(), return_index=True)
            best_pairs = kept_pairs[np.sort(first_indices)]
            required_count = self.min_regions if cutoff < self.min_confidence else self.max_regions
            if len(best_pairs) >= required_count or len(pairs) == len(flat_scores):
                break
            top_k *= 4
        confident_count = int((flat_scores[best_pairs] >= self.min_confidence).sum())
        clamped_count = min(max(confident_count, self.min_regions), self.max_regions)
        region_count = clamped_count if self.min_confidence else self.max_regions
        best_pairs = best_pairs[:region_count]
        best_indices = best_pairs // class_count
        # Pad to `region_count` with boxes that NMS suppressed in every class, at confidence 0.
        padding_indices = torch.from_numpy(
            np.setdiff1d(np.arange(len(boxes)), best_indices.numpy())
        )
        padding_indices = padding_indices[: region_count - len(best_pairs)]
        return Selection(
            torch.cat([best_indices, padding_indices]),
            torch.cat([flat_scores[best_pairs], flat_scores.new_zeros(len(padding_indices))]),
            torch.cat([best_pairs % class_count, scores[padding_indices].argmax(1)]),
        )

    def select_from_estimates(
        self, boxes: Tensor, estimates: Tensor, compute_exact_scores: Callable[[Tensor], Tensor]
    ) -> Selection:
        """Reproduce `select_boxes` from approximate scores, computing exact scores for few boxes.

        Estimated scores are multiplied by `error_margin`: twice the largest observed error, in log
        space. The loop ends when every selected box has exact scores despite that margin.
        """
        scores, is_estimate = estimates.clone(), torch.ones(len(boxes), dtype=torch.bool)
        error_margin = 1.0
        while True:
            upper_bounds = torch.where(is_estimate[:, None], scores * error_margin, scores)
            selection = self.select_boxes(boxes, upper_bounds)
            pending_mask = is_estimate[selection.indices]
            if not pending_mask.any():
                return selection
            indices, classes = selection.indices[pending_mask], selection.classes[pending_mask]
            scores[indices], is_estimate[indices] = compute_exact_scores(indices), False
            ratios = (scores[indices, classes] + 1e-20) / (estimates[indices, classes] + 1e-20)
            error_margin = max(error_margin, float((2 * ratios.log().abs().max()).exp()))
