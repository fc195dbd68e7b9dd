from dataclasses import replace

import pytest

from refinecap.params import ExtractParams, RuntimeParams
from refinecap.regions.extraction import create_extraction_job
from refinecap.regions.spot_check import select_reproducible_stores
from stages import paths
from tests.regions.conftest import FP32
from tests.regions.test_extraction import (
    IMAGE_DIRECTORY,
    list_images,
    run_extraction,
    write_test_images,
)


@pytest.mark.parametrize(("scale", "is_reused", "probe_count"), [(1.01, True, 1), (1.2, False, 3)])
def test_store_is_reused_only_if_current_code_reproduces_it(
    extractor, scale, is_reused, probe_count
):
    write_test_images(6)
    run_extraction()
    job = create_extraction_job(
        list_images(), IMAGE_DIRECTORY, ExtractParams(), RuntimeParams(), FP32
    )

    def compute_edited_regions(rows):
        return (replace(x, features=x.features * scale) for x in job.compute_regions(rows))

    extractor.extracted_count = 0
    edited_job = replace(job, compute_regions=compute_edited_regions)
    assert select_reproducible_stores(edited_job, [paths.FEATURES]) == [paths.FEATURES] * is_reused
    assert extractor.extracted_count == probe_count
