import pytest
import timm
import torch
from timm.layers import to_2tuple

from refinecap.regions.backbones.feature_maps import compute_feature_map

MODEL_OPTIONS = {
    "pit_ti_224": {"img_size": 120, "depth": [1, 1, 1]},
    "beit_base_patch16_224": {"img_size": 32, "depth": 1, "embed_dim": 48},
    "eva02_tiny_patch14_224": {"img_size": 28, "depth": 1},
    "vit_tiny_patch16_224": {"img_size": 32, "depth": 1},
    "convnext_atto": {"depths": (1, 1, 1, 1)},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "depths": (1, 1, 1, 1), "embed_dim": 24},
    "hiera_tiny_224": {"img_size": (64, 64)},
    "test_efficientnet": {},
}


@pytest.mark.parametrize("name", MODEL_OPTIONS)
@torch.no_grad()
def test_regions_match_the_classifier_input_and_differ_by_position(name):
    torch.manual_seed(0)
    model = timm.create_model(name, **MODEL_OPTIONS[name]).eval()
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    pixels = torch.randn(2, 3, *to_2tuple(MODEL_OPTIONS[name].get("img_size", 64)))
    output = model.forward_features(pixels)
    feature_map = compute_feature_map(model, pixels, returns_tokens=output.ndim == 3)
    features = feature_map.pool_pyramid(2)
    torch.testing.assert_close(features[:, 0], model.forward_head(output, pre_logits=True))
    assert torch.pdist(features[0]).min() > 1e-3 * features[0, 0].norm()
    if name.startswith(("beit", "eva")):  # each 2 x 2 region is one patch token
        torch.testing.assert_close(features[:, 1:], model.fc_norm(output[:, 1:]))
    if name.startswith("convnext"):
        bottom_left = model.forward_head(output[:, :, 1:, :1], pre_logits=True)
        torch.testing.assert_close(features[:, 3], bottom_left)
