"""Reference implementations: stock detectron2 on one image, and region selection with loops."""

import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.ops import nms

from refinecap.regions.detector.compat import build_model, get_cfg, patch_imports

with patch_imports():
    from detectron2.data.transforms import ResizeShortestEdge


def load_stock_config(path):
    config = get_cfg()
    config.set_new_allowed(True)
    config.merge_from_file(str(path))
    config.MODEL.DEVICE = "cpu"
    return config


def load_stock_model(config, weights_path):
    model = build_model(config).eval()
    arrays = pickle.loads(weights_path.read_bytes())["model"]
    model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return model


def apply_caffe_pooling(model):
    stem = model.backbone.stem
    stem.forward = lambda x: F.max_pool2d(stem.conv1(x).relu(), 3, 2, ceil_mode=True)


def dilate_res5(model):
    res5 = model.roi_heads.res5
    res5[0].conv1.stride = res5[0].shortcut.stride = (1, 1)
    for block in res5:
        block.conv2.dilation = block.conv2.padding = (2, 2)


def select_boxes_with_loops(boxes, scores, min_regions, max_regions, min_confidence):
    confidences, classes = torch.zeros(len(boxes)), scores.argmax(1)
    for class_index in range(scores.shape[1]):
        for box_index in nms(boxes, scores[:, class_index].contiguous(), 0.3).tolist():
            if scores[box_index, class_index] > confidences[box_index]:
                confidences[box_index] = scores[box_index, class_index]
                classes[box_index] = class_index
    region_count = min(max(int((confidences >= min_confidence).sum()), min_regions), max_regions)
    order = confidences.argsort(descending=True, stable=True)[:region_count]
    return order, confidences[order], classes[order]


@torch.no_grad()
def compute_stock_regions(model, config, image, extract):
    """Return the features, boxes, confidences and classes of `image`."""
    pixels = np.asarray(image)[:, :, :: -1 if config.INPUT.FORMAT == "BGR" else 1]
    resize = ResizeShortestEdge([config.INPUT.MIN_SIZE_TEST] * 2, config.INPUT.MAX_SIZE_TEST)
    pixels = resize.get_transform(pixels).apply_image(pixels)
    batch = model.preprocess_image([{"image": torch.tensor(pixels.copy()).permute(2, 0, 1)}])
    feature_maps = model.backbone(batch.tensor)
    boxes = model.proposal_generator(batch, feature_maps)[0][0].proposal_boxes
    features = model.roi_heads._shared_roi_transform([feature_maps["res4"]], [boxes]).mean((2, 3))
    scores = model.roi_heads.box_predictor(features)[0].softmax(1)[:, :-1]
    limits = (extract.min_regions, extract.regions, extract.min_confidence)
    order, confidences, classes = select_boxes_with_loops(boxes.tensor, scores, *limits)
    boxes.scale(image.width / pixels.shape[1], image.height / pixels.shape[0])
    return [
        tensor.numpy() for tensor in (features[order], boxes.tensor[order], confidences, classes)
    ]
