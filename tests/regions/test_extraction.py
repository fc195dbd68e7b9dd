import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from benchmarks.detector_weights import generate_image
from refinecap.datasets.manifest import ImageFile, ImageManifest, write_images
from refinecap.digests import hash_file
from refinecap.errors import UserError
from refinecap.params import ExtractParams, RuntimeParams
from refinecap.regions import loading
from refinecap.regions.extraction import create_extraction_job, run_job
from refinecap.regions.store import FeatureStore
from stages import paths
from tests.regions.conftest import FP32

IMAGE_DIRECTORY = Path("images")


def write_test_images(image_count):
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    for index in range(image_count):
        generate_image((64, 48), index).save(IMAGE_DIRECTORY / f"{index:02}.jpg")


def list_images():
    files = sorted(IMAGE_DIRECTORY.iterdir())
    return ImageManifest(
        [ImageFile(file.name, file.name, hash_file(file)) for file in files], is_demo=False
    )


def run_extraction(earlier_paths=(), image_list=None, **extract_params):
    job = create_extraction_job(
        image_list or list_images(),
        IMAGE_DIRECTORY,
        ExtractParams(**extract_params),
        RuntimeParams(),
        FP32,
    )
    run_job(job, paths.FEATURES, FP32, earlier_paths)
    return paths.FEATURES.read_bytes()


def run_with_corrupt_image():
    write_test_images(6)
    (IMAGE_DIRECTORY / "02.jpg").write_bytes((IMAGE_DIRECTORY / "02.jpg").read_bytes()[:700])
    with pytest.raises(UserError, match=r"(?s)1 of 6 images failed.*02\.jpg.*truncated"):
        run_extraction()
    assert not paths.FEATURES.exists()


@pytest.mark.parametrize(
    ("remedy", "recomputed_count"), [("repair", 1), ("remove", 0), ("repair and edit", 2)]
)
def test_corrupt_image_preserves_completed_rows(extractor, remedy, recomputed_count):
    run_with_corrupt_image()
    write_test_images(6)
    if remedy == "remove":
        (IMAGE_DIRECTORY / "02.jpg").unlink()
    if remedy == "repair and edit":
        generate_image((64, 48), 99).save(IMAGE_DIRECTORY / "04.jpg")
    resumed_bytes = run_extraction()
    assert extractor.extracted_count == 5 + recomputed_count
    assert not list(Path(".scratch").rglob("*.h5"))
    assert resumed_bytes == run_extraction()


@pytest.mark.parametrize(
    ("fault", "recomputed_count"), [("bit flip", 2), ("truncation", 6), ("other weights", 6)]
)
def test_corrupt_or_stale_rows_are_recomputed(extractor, fault, recomputed_count):
    run_with_corrupt_image()
    write_test_images(6)
    (scratch_path,) = Path(".scratch").rglob("*.h5")
    data = bytearray(scratch_path.read_bytes())
    data[FeatureStore(scratch_path, verify_rows=False).offset] ^= fault == "bit flip"
    scratch_path.write_bytes(data[: -1 if fault == "truncation" else None])
    if fault == "other weights":
        extractor.identity = {"source": "other"}
    resumed_bytes = run_extraction()
    assert extractor.extracted_count == 5 + recomputed_count
    assert resumed_bytes == run_extraction()


def test_image_replaced_after_prepare_is_not_stored(extractor):
    write_test_images(3)
    image_list = list_images()
    generate_image((64, 48), 99).save(IMAGE_DIRECTORY / "01.jpg")
    with pytest.raises(UserError, match=r"01\.jpg changed after the prepare stage"):
        run_extraction(image_list=image_list)
    write_test_images(3)
    assert run_extraction() == run_extraction()


def test_identical_files_are_extracted_once_and_each_failure_is_reported(extractor):
    write_test_images(2)
    shutil.copy(IMAGE_DIRECTORY / "00.jpg", IMAGE_DIRECTORY / "copy.jpg")
    run_extraction()
    assert extractor.extracted_count == 2
    assert np.array_equal(*FeatureStore(paths.FEATURES).features[[0, 2]])
    for name in ("x.jpg", "y.jpg"):
        (IMAGE_DIRECTORY / name).touch()
    with pytest.raises(UserError, match="2 of 5 images failed"):
        run_extraction()


def test_disk_space_is_checked_before_extraction(extractor, monkeypatch):
    write_test_images(2)
    extractor.feature_width = 10**6
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(UserError, match="has 1 MB free"):
        run_extraction()
    assert extractor.extracted_count == 0


def test_demo_detector_rejects_other_datasets():
    with pytest.raises(UserError, match=r"presets/photos\.yaml"):
        create_extraction_job(
            ImageManifest([], False), IMAGE_DIRECTORY, ExtractParams(source="detector"), None, FP32
        )


@pytest.mark.parametrize(
    ("weights", "file", "expects_warning"),
    [
        ("COCO-Detection/faster_rcnn_R_101_C4_3x", "val2014/COCO_val2014_000000000042.jpg", True),
        ("COCO-Detection/faster_rcnn_R_101_C4_3x", "dog.jpg", False),
        ("visual_genome.pkl", "val2014/COCO_val2014_000000000042.jpg", False),
    ],
)
def test_zoo_detector_on_coco_warns_about_data_leakage(
    extractor, capsys, weights, file, expects_warning
):
    images = ImageManifest([ImageFile(42, file, "")], is_demo=False)
    params = ExtractParams(source="detector", weights=weights)
    create_extraction_job(images, IMAGE_DIRECTORY, params, RuntimeParams(), FP32)
    assert ("Karpathy" in capsys.readouterr().err) == expects_warning


def test_missing_detectron2_error_includes_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("detectron2")] + ["detectron2"]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("refinecap.regions.detector.extractor", "refinecap.regions.detector.compat"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(UserError, match="conda_packages"):
        loading.open_extractor(ExtractParams(source="detector"), FP32)


def start_stage(extract_params, **runtime):
    params = {
        "data": {"root": str(IMAGE_DIRECTORY)},
        "extract": extract_params,
        "runtime": {"device": "cpu"} | runtime,
    }
    Path("params.yaml").write_text(yaml.safe_dump(params))
    environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "stages.extract"]
    return subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def count_started_rows():
    try:
        (scratch_path,) = Path(".scratch").rglob("*.h5")
        return np.count_nonzero(FeatureStore(scratch_path, verify_rows=False).counts)
    except ValueError, UserError:
        return 0


def test_resume_with_two_processes_after_sigkill_is_byte_identical():
    write_test_images(24)
    images = list_images()
    write_images(paths.IMAGES, images)
    extract_params = {"source": "grid", "backbone": "resnet50.a1_in1k", "image_size": 96}
    runtime = {"precision": "fp32", "images_at_once": 2}
    # Opening a FIFO blocks until it has a writer, so the stage stops at image 15.
    backup_path = (IMAGE_DIRECTORY / "15.jpg").rename("15.jpg")
    os.mkfifo(IMAGE_DIRECTORY / "15.jpg")
    with start_stage(extract_params, **runtime) as stage:
        while count_started_rows() < 6 and stage.poll() is None:
            time.sleep(0.05)
        stage.kill()
    assert stage.returncode == -signal.SIGKILL
    backup_path.replace(IMAGE_DIRECTORY / "15.jpg")
    with start_stage(extract_params, gpus=2, **runtime) as stage:
        stderr_text = stage.communicate()[1]
    assert stage.returncode == 0, stderr_text
    assert "Resuming" in stderr_text
    job = create_extraction_job(
        images, IMAGE_DIRECTORY, ExtractParams(**extract_params), RuntimeParams(**runtime), FP32
    )
    run_job(replace(job, cache_key_inputs="uninterrupted"), Path("uninterrupted.h5"), FP32)
    assert paths.FEATURES.read_bytes() == Path("uninterrupted.h5").read_bytes()
