"""Resolve `extract.weights` to a checkpoint, and load it into a detectron2 model."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch

from refinecap.digests import hash_file, hash_json
from refinecap.errors import UserError
from refinecap.formats import Format
from refinecap.regions.detector.compat import (
    GeneralizedRCNN,
    PathManager,
    build_model,
    get_checkpoint_url,
)
from refinecap.regions.detector.settings import DetectorSettings
from refinecap.regions.inputs import (
    DEMO_WEIGHTS,
    parse_hub_reference,
    parse_zoo_name,
    resolve_local_file,
)
from refinecap.regions.weights import StateDict, download_from_hub, read_weights

DEMO_HEADS_PATH = Path(__file__).with_name("demo_heads.safetensors")
DEMO_HEADS_FORMAT = Format("demo-heads", 1, "Reinstall RefineCap.")

_REQUIRED_KEY_PREFIXES = (
    "backbone.stem.",
    *(f"backbone.res{stage}." for stage in (2, 3, 4)),
    "proposal_generator.rpn_head.",
    "roi_heads.res5.",
    "roi_heads.box_predictor.cls_score.",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    state_dict: StateDict
    sha256: str


def load_checkpoint(weights: str) -> Checkpoint:
    """`weights` is "demo", a model zoo name, a huggingface.co reference or a local path."""
    if weights == DEMO_WEIGHTS:
        backbone = load_demo_backbone()
        head_arrays, _ = DEMO_HEADS_FORMAT.read_arrays(DEMO_HEADS_PATH)
        heads = {name: torch.tensor(array) for name, array in head_arrays.items()}
        sha256 = hash_json(backbone.sha256, hash_file(DEMO_HEADS_PATH))
        return Checkpoint(DEMO_WEIGHTS, backbone.state_dict | heads, sha256)
    if zoo_name := parse_zoo_name(weights):
        path = _download_from_zoo(zoo_name)
    elif reference := parse_hub_reference(weights):
        file_name = reference["file"]
        file_names = [file_name] if file_name else ["model.safetensors", "pytorch_model.bin"]
        path = download_from_hub(reference["repository"] or "", file_names, reference["revision"])
    else:
        path = resolve_local_file("extract.weights", weights)
    return Checkpoint(str(path), read_weights(path), hash_file(path))


def load_demo_backbone() -> Checkpoint:
    """Load timm's ImageNet ResNet-50, and convert its state dict keys to detectron2's."""
    path = download_from_hub("timm/resnet50.a1_in1k", ["model.safetensors"])
    state_dict = {}
    for name, tensor in read_weights(path).items():
        for pattern, replacement in (
            (r"bn(\d)", r"conv\1.norm"),
            (r"downsample\.0", "shortcut"),
            (r"downsample\.1", "shortcut.norm"),
            (r"^conv1", "backbone.stem.conv1"),
            *((f"^layer{stage}", f"backbone.res{stage + 1}") for stage in (1, 2, 3)),
            (r"^layer4", "roi_heads.res5"),
        ):
            name = re.sub(pattern, replacement, name)
        state_dict[name] = tensor
    return Checkpoint(str(path), state_dict, hash_file(path))


def _download_from_zoo(zoo_name: str) -> Path:
    try:
        url = get_checkpoint_url(zoo_name)
    except RuntimeError as error:
        raise UserError(
            f"extract.weights: detectron2's model zoo has no weights for {zoo_name}."
        ) from error
    PathManager.set_logging(False)
    try:
        return Path(PathManager.get_local_path(url))
    except OSError as error:
        raise UserError(
            f"Cannot download {url}: {error}. Download it manually, then set extract.weights to "
            f"that file and extract.config to {zoo_name}."
        ) from error


def build_detector(settings: DetectorSettings, checkpoint: Checkpoint) -> GeneralizedRCNN:
    """Build the model on the CPU, and load the weights of every layer that extraction uses."""
    model = build_model(settings.to_config()).eval()
    if not settings.res5_halves:
        first_block = model.roi_heads.res5[0]
        first_block.conv1.stride = first_block.conv2.stride = first_block.shortcut.stride = (1, 1)
        for block in model.roi_heads.res5:
            block.conv2.padding = block.conv2.dilation = (2, 2)
    expected = _select_required_tensors(model.state_dict())
    actual = _select_required_tensors(checkpoint.state_dict)
    errors = [f"{name} is missing" for name in expected if name not in actual]
    for name, tensor in actual.items():
        if name not in expected:  # such as ResNet-101 weights with a ResNet-50 config
            errors.append(f"{name} is an unexpected key")
        elif tensor.shape != expected[name].shape:
            errors.append(
                f"{name} has shape {list(tensor.shape)}, expected {list(expected[name].shape)}"
            )
        elif not tensor.float().sum().isfinite():
            errors.append(f"{name} contains NaN or infinity")
    if errors:
        suffix = f"; and {len(errors) - 3} more" if len(errors) > 3 else ""
        raise UserError(
            f"{checkpoint.name} does not match the detector's config: {'; '.join(errors[:3])}"
            f"{suffix}. extract.weights and extract.config must describe the same C4 model."
        )
    model.load_state_dict(actual, strict=False)
    return model


def find_saved_anchors(model: GeneralizedRCNN, checkpoint: Checkpoint) -> torch.Tensor | None:
    """Return the checkpoint's cell anchors, if they can replace the different ones of `model`."""
    saved_anchors = checkpoint.state_dict.get("proposal_generator.anchor_generator.cell_anchors.0")
    (anchors,) = model.proposal_generator.anchor_generator.cell_anchors
    if saved_anchors is None or saved_anchors.shape != anchors.shape:
        return None
    return None if saved_anchors.to(anchors).equal(anchors) else saved_anchors


def _select_required_tensors(state_dict: StateDict) -> StateDict:
    return {
        name: tensor
        for name, tensor in state_dict.items()
        if name.startswith(_REQUIRED_KEY_PREFIXES) and not name.endswith("num_batches_tracked")
    }
