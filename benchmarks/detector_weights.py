"""Seeded detector weights and synthetic images, for offline benchmarks and tests."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from PIL import Image

from refinecap.regions.detector.compat import ZOO_CONFIG_DIRECTORY, build_model, patch_imports

with patch_imports():
    from detectron2.layers import FrozenBatchNorm2d
    from detectron2.structures import Boxes

ZOO_MODEL = "COCO-Detection/faster_rcnn_R_101_C4_3x.yaml"


def generate_image(size: tuple[int, int], seed: int) -> Image.Image:
    """Blend noise at three scales, so that different boxes have different features."""
    generator = np.random.default_rng(seed)
    layers = [
        Image.fromarray(generator.integers(0, 256, (n, n, 3), np.uint8)).resize(size)
        for n in (4, 12, 60)
    ]
    return Image.blend(Image.blend(layers[0], layers[1], 0.5), layers[2], 0.25)


def write_config(path: Path, overrides: dict[str, Any]) -> Path:
    """Write a config that extends `ZOO_MODEL` with overrides like {"MODEL.RESNETS.DEPTH": 50}."""
    base_path = ZOO_CONFIG_DIRECTORY / ZOO_MODEL
    content: dict[str, Any] = {"_BASE_": str(base_path)}
    for key, value in overrides.items():
        *section_names, name = key.split(".")
        section = content
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    path.write_text(yaml.safe_dump(content))
    return path


@torch.no_grad()
def write_seeded_weights(path: Path, config: Any, seed: int = 0) -> Path:
    """Save random weights for `config` in the model zoo's format, scaled like trained weights."""
    config = config.clone()
    config.MODEL.DEVICE = "cpu"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build_model(config).eval()
        for name, layer in model.named_modules():
            if isinstance(getattr(layer, "norm", None), FrozenBatchNorm2d):
                gain = 0.02 if "stem" in name else 0.2 if name.endswith("conv3") else 1.0
                out_channels, in_channels = layer.weight.shape[:2]
                layer.weight *= (out_channels / in_channels) ** 0.5
                layer.norm.weight.uniform_(0.7 * gain, 1.1 * gain)
                layer.norm.running_var.uniform_(0.7, 1.3)
                layer.norm.running_mean.normal_(0, 0.1)
                layer.norm.bias.normal_(0, 0.05)
        # At its default initialisation, the classifier would give every box the same scores.
        pixels = torch.tensor(np.asarray(generate_image((128, 96), seed))).permute(2, 0, 1)
        res4 = model.backbone(model.preprocess_image([{"image": pixels}]).tensor)["res4"]
        top_left = torch.rand(6, 2) * 64
        boxes = Boxes(torch.cat([top_left, top_left + 32], dim=1))
        features = model.roi_heads._shared_roi_transform([res4], [boxes]).mean((2, 3))
        classifier, mean_feature = model.roi_heads.box_predictor.cls_score, features.mean(0)
        classifier.weight -= torch.outer(
            classifier.weight @ mean_feature, mean_feature / (mean_feature @ mean_feature)
        )
        classifier.weight *= 1.5 / classifier(features).std()
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 4))
    return path
