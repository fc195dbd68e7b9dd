"""Benchmark region extraction against detectron2's `DefaultPredictor`: same JPEGs and weights.

Size "paper" is the model zoo's unmodified ResNet-101 C4 config: a short side of 800 pixels and
1,000 proposals, of which at most 50 are selected.
"""

from pathlib import Path
from typing import Any

from benchmarks.detector_weights import generate_image, write_config, write_seeded_weights
from benchmarks.workload import Job, Workload
from refinecap.datasets.manifest import ImageFile, ImageManifest
from refinecap.digests import hash_file
from refinecap.params import ExtractParams, RuntimeParams
from refinecap.regions.detector.compat import PathManager, get_cfg, patch_imports
from refinecap.regions.extraction import create_extraction_job, run_job

with patch_imports():
    from detectron2.data.detection_utils import read_image
    from detectron2.engine import DefaultPredictor

_IMAGE_SIZES = ((640, 480), (427, 640), (500, 375), (640, 426))
_SMALL_OVERRIDES = {
    "INPUT.MIN_SIZE_TEST": 320,
    "INPUT.MAX_SIZE_TEST": 533,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 100,
}


def _write_images(workload: Workload) -> list[Path]:
    image_count = (
        32 if workload.hardware.device.type == "cuda" else {"paper": 2, "small": 4}[workload.size]
    )
    image_paths = [workload.directory / f"{index}.jpg" for index in range(image_count)]
    for index, path in enumerate(image_paths):
        generate_image(_IMAGE_SIZES[index % len(_IMAGE_SIZES)], index).save(path)
    return image_paths


def _write_detector_files(workload: Workload) -> tuple[Path, Any]:
    config_path = write_config(
        workload.directory / "config.yaml", _SMALL_OVERRIDES if workload.size == "small" else {}
    )
    config, weights_path = get_cfg(), workload.directory / f"{workload.size}.pkl"
    config.merge_from_file(str(config_path))
    config.MODEL.DEVICE = str(workload.hardware.device)
    config.MODEL.WEIGHTS = str(
        weights_path if weights_path.exists() else write_seeded_weights(weights_path, config)
    )
    return config_path, config


def build_extract_job(workload: Workload) -> Job:
    config_path, config = _write_detector_files(workload)
    max_regions = {"paper": 50, "small": 10}[workload.size]
    extract = ExtractParams(
        source="detector",
        weights=config.MODEL.WEIGHTS,
        config=str(config_path),
        regions=max_regions,
    )
    images = [ImageFile(path.name, path.name, hash_file(path)) for path in _write_images(workload)]
    image_list = ImageManifest(images, is_demo=False)
    job = create_extraction_job(
        image_list, workload.directory, extract, RuntimeParams(), workload.hardware
    )
    return Job(
        lambda: run_job(job, workload.directory / "features.h5", workload.hardware), len(images)
    )


def build_baseline_extract_job(workload: Workload) -> Job:
    PathManager.set_logging(False)
    predictor = DefaultPredictor(_write_detector_files(workload)[1])
    image_paths = _write_images(workload)

    def run_predictor() -> None:
        for path in image_paths:
            predictor(read_image(str(path), "BGR"))["instances"].to("cpu")

    return Job(run_predictor, len(image_paths))
