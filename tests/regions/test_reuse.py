import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from benchmarks.detector_weights import generate_image
from refinecap.digests import hash_file
from refinecap.errors import UserError
from refinecap.params import ExtractParams
from refinecap.regions import extractor as extractor_module
from refinecap.regions import reuse
from refinecap.regions.loading import open_extractor, reopen_extractor
from refinecap.regions.reuse import compute_row_digest, list_earlier_stores
from stages import paths
from tests.regions.conftest import FP32
from tests.regions.test_extraction import (
    IMAGE_DIRECTORY,
    run_extraction,
    write_test_images,
)

CACHE_DIRECTORY = Path("cache")


@pytest.fixture
def count_extractions(extractor, monkeypatch):
    """Extract six images. Returns a function that reruns the stage and counts its extractions."""
    CACHE_DIRECTORY.mkdir()
    monkeypatch.setattr(reuse, "_list_cache_objects", lambda: list(CACHE_DIRECTORY.iterdir()))

    def rerun_stage(**extract_params):
        if paths.FEATURES.exists():  # DVC deletes the output, and retains it in its cache
            paths.FEATURES.rename(CACHE_DIRECTORY / hash_file(paths.FEATURES))
            paths.FEATURES.unlink(missing_ok=True)
        extractor.extracted_count = 0
        run_extraction(list_earlier_stores(paths.FEATURES), **extract_params)
        return extractor.extracted_count

    write_test_images(6)
    assert rerun_stage() == 6
    return rerun_stage


def test_unchanged_store_is_linked_instead_of_copied(count_extractions):
    assert count_extractions() == 0
    (cache_path,) = CACHE_DIRECTORY.iterdir()
    assert paths.FEATURES.samefile(cache_path)


def test_only_new_content_is_extracted(count_extractions):
    write_test_images(8)
    generate_image((64, 48), 99).save(IMAGE_DIRECTORY / "01.jpg")
    (IMAGE_DIRECTORY / "02.jpg").rename(IMAGE_DIRECTORY / "renamed.jpg")
    (IMAGE_DIRECTORY / "03.jpg").unlink()
    assert count_extractions(regions=20) == 3
    assert paths.FEATURES.read_bytes() == run_extraction(regions=20)
    write_test_images(8)  # 01.jpg and 03.jpg are only in the first store
    assert count_extractions() == 0


@pytest.mark.parametrize("dataset", ["features", "boxes", "checksums"])
def test_corrupt_row_is_extracted_again(count_extractions, dataset):
    expected = paths.FEATURES.read_bytes()
    with h5py.File(paths.FEATURES, "r+") as file:
        file[dataset][2] = file[dataset][3] + 1
    assert count_extractions() == 1
    assert paths.FEATURES.read_bytes() == expected


def test_other_identity_or_disabled_reuse_extracts_every_image(
    count_extractions, extractor, monkeypatch
):
    extractor.identity = {"source": "other"}
    assert count_extractions() == 6
    monkeypatch.setenv("REFINECAP_REUSE_FEATURES", "0")
    assert count_extractions() == 6


def test_stores_are_found_in_a_configured_dvc_cache_with_the_locked_one_first():
    Path(".dvc").mkdir()
    Path(".dvc/config").write_text(
        "[core]\nno_scm = true\nanalytics = false\n[cache]\ndir = ../shared\n"
    )
    Path("dvc.lock").write_text("md5: ab01\n")
    directory = Path("shared/files/md5/ab").absolute()
    directory.mkdir(parents=True)
    for name in ("01", "02"):
        shutil.copy(Path(__file__).parents[1] / "samples/features-v1.h5", directory / name)
    (directory / "03").write_text("another output")
    assert list_earlier_stores(paths.FEATURES) == [directory / "01", directory / "02"]


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.tif", "f4"), ("a.tif", "u2"), ("a.png", "u2"), ("a.tif", "u1")]
)
def test_only_high_bit_depth_images_have_a_new_row_digest(name, dtype):
    Image.fromarray(np.ones((4, 4), dtype)).save(name)
    assert (compute_row_digest(Path(name), "digest") == "digest") == (dtype == "u1")


def test_code_revision_changes_the_identity_and_rejects_earlier_models(monkeypatch):
    extract = ExtractParams(backbone="resnet18.a1_in1k", image_size=64, regions=5)
    earlier_identity = open_extractor(extract, FP32).identity
    monkeypatch.setattr(extractor_module, "CODE_REVISION", 1)
    identity = open_extractor(extract, FP32).identity
    assert identity != earlier_identity
    assert reopen_extractor(identity, FP32).identity == identity
    with pytest.raises(UserError, match="CODE_REVISION 0"):
        reopen_extractor(earlier_identity, FP32)
