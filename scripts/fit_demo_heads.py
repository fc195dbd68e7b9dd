"""Train the demo detector's RPN head and box predictor with detectron2, on a frozen ResNet-50.

Run `python -m scripts.fit_demo_heads` after changing the scene generator or `DEMO_SETTINGS`.
"""

from collections.abc import Callable
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor

from refinecap.console import Command, log_message, track_progress
from refinecap.datasets.demo.cache import SCENE_SIZE
from refinecap.datasets.demo.scenes import SHAPES, Scene, make_scene
from refinecap.regions.detector.box_head import BoxHead
from refinecap.regions.detector.checkpoints import (
    DEMO_HEADS_FORMAT,
    DEMO_HEADS_PATH,
    load_demo_backbone,
)
from refinecap.regions.detector.compat import ImageList, build_model, patch_imports
from refinecap.regions.detector.layers import build_fused_backbone
from refinecap.regions.detector.settings import DEMO_SETTINGS

with patch_imports():
    from detectron2.structures import Boxes, Instances
    from detectron2.utils.events import EventStorage

SCENE_SEED = -1  # data.seed is non-negative, so these scenes are in no demo dataset
SCENE_COUNT = 1000
BATCH_SIZE = 16
HEAD_KEY_PREFIXES = ("proposal_generator.rpn_head.", "roi_heads.box_predictor.")
CPU = torch.device("cpu")
IMAGE_SHAPE = SCENE_SIZE[::-1]


@click.command(cls=Command, help=__doc__)
def main() -> None:
    torch.manual_seed(0)
    config = DEMO_SETTINGS.to_config()
    config.MODEL.RPN.IOU_THRESHOLDS = [0.3, 0.45]  # anchors are sparse, so IoUs are low
    config.MODEL.RPN.POST_NMS_TOPK_TRAIN = DEMO_SETTINGS.proposals
    config.MODEL.RPN.NMS_THRESH = 0.5  # keep poorly localised proposals as training examples
    config.MODEL.ROI_HEADS.POSITIVE_FRACTION = 0.5
    model = build_model(config).train()
    model.load_state_dict(load_demo_backbone().state_dict, strict=False)
    feature_maps, targets = _precompute_feature_maps(model)

    def run_rpn(rows: list[int]) -> tuple[list[Instances], dict[str, Tensor]]:
        images = ImageList(feature_maps[rows], [IMAGE_SHAPE] * len(rows))
        return model.proposal_generator(
            images, {"res4": feature_maps[rows]}, [targets[row] for row in rows]
        )

    with EventStorage():
        _train_head("proposals", model.proposal_generator, lambda rows: run_rpn(rows)[1], 6, 1e-3)
        head = BoxHead(model.roi_heads.res5, DEMO_SETTINGS, CPU, torch.float32)
        labeled_proposals, features = [], []
        with torch.no_grad():
            for row in track_progress(range(SCENE_COUNT), "res5", "scenes"):
                (proposals,) = model.roi_heads.label_and_sample_proposals(
                    run_rpn([row])[0], [targets[row]]
                )
                labeled_proposals.append(proposals)
                compute_features = head.bind_feature_map(feature_maps[row : row + 1])
                features.append(compute_features(proposals.proposal_boxes.tensor))
        predictor = model.roi_heads.box_predictor
        # Most res5 activations are near zero, so train the predictor on standardised features.
        std, mean = torch.std_mean(torch.cat(features), dim=0)
        std += std.median() / 2
        features = [(scene_features - mean) / std for scene_features in features]

        def compute_box_losses(rows: list[int]) -> dict[str, Tensor]:
            predictions = predictor(torch.cat([features[row] for row in rows]))
            return predictor.losses(predictions, [labeled_proposals[row] for row in rows])

        _train_head("classes", predictor, compute_box_losses, 25, 3e-3)
    for layer in (predictor.cls_score, predictor.bbox_pred):
        layer.weight.data /= std
        layer.bias.data -= layer.weight.data @ mean
    state_dict = model.state_dict()
    head_arrays = {
        name: state_dict[name].half().numpy()
        for name in state_dict
        if name.startswith(HEAD_KEY_PREFIXES)
    }
    DEMO_HEADS_FORMAT.write_arrays(DEMO_HEADS_PATH, head_arrays, {"classes": SHAPES})


@torch.no_grad()
def _precompute_feature_maps(model: Any) -> tuple[Tensor, list[Instances]]:
    """Return each scene's res4 feature map (constant across epochs) and ground-truth boxes."""
    backbone = build_fused_backbone(model.backbone, DEMO_SETTINGS.caffe_pooling, CPU)
    feature_maps, targets = [], []
    for index in track_progress(range(SCENE_COUNT), "res4", "scenes"):
        scene = make_scene(SCENE_SEED, index)
        pixels = torch.tensor(np.asarray(scene.image))[None].permute(0, 3, 1, 2)
        feature_maps.append(backbone((pixels - model.pixel_mean) / model.pixel_std))
        targets.append(_build_target(scene))
    return torch.cat(feature_maps), targets


def _build_target(scene: Scene) -> Instances:
    return Instances(
        IMAGE_SHAPE,
        gt_boxes=Boxes(torch.tensor([scene_object.box for scene_object in scene.objects])),
        gt_classes=torch.tensor(
            [SHAPES.index(scene_object.shape) for scene_object in scene.objects]
        ),
    )


def _train_head(
    label: str,
    head: torch.nn.Module,
    compute_losses: Callable[[list[int]], dict[str, Tensor]],
    epoch_count: int,
    learning_rate: float,
) -> None:
    batches = [
        rows for _ in range(epoch_count) for rows in torch.randperm(SCENE_COUNT).split(BATCH_SIZE)
    ]
    optimizer = torch.optim.AdamW(head.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, len(batches))
    for rows in track_progress(batches, label, "steps"):
        losses = compute_losses(rows.tolist())
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        scheduler.step()
    log_message(", ".join(f"{name} {loss.item():.4f}" for name, loss in losses.items()))


if __name__ == "__main__":
    main()
