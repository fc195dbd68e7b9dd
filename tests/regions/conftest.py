from pathlib import Path

import numpy as np
import pytest
import torch

from refinecap.hardware import Hardware
from refinecap.regions import loading
from refinecap.regions.extractor import Extractor
from refinecap.regions.store import Regions

FP32 = Hardware(torch.device("cpu"), torch.float32)
BF16 = Hardware(torch.device("cpu"), torch.bfloat16)
requires_bfloat16 = pytest.mark.skipif(
    not torch.cpu._is_avx512_bf16_supported(), reason="this CPU has no bfloat16"
)


@pytest.fixture(autouse=True)
def project_directory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)


class MeanColorExtractor(Extractor):
    feature_width, hardware, batch_size = 3, FP32, 2

    def __init__(self):
        self.identity, self.extracted_count = {"source": "test"}, 0

    def _resize_image(self, image):
        return image

    def _compute_regions(self, pixels, original_sizes):
        self.extracted_count += len(pixels)
        return [
            Regions(image.mean((1, 2))[None].half().numpy(), np.zeros((1, 4))) for image in pixels
        ]


@pytest.fixture
def extractor(monkeypatch):
    extractor = MeanColorExtractor()
    monkeypatch.setattr(loading, "open_extractor", lambda *_: extractor)
    return extractor
