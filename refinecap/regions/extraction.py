"""Resumable extraction: completed rows survive a killed process or a corrupt image."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refinecap.console import log_message, track_progress
from refinecap.datasets.manifest import ImageFile, ImageManifest
from refinecap.digests import compute_cached_digests, hash_json
from refinecap.errors import UserError
from refinecap.files import replace_atomically, require_disk_space
from refinecap.hardware import Hardware
from refinecap.params import ExtractParams, RuntimeParams
from refinecap.regions.extractor import HashedImageFile
from refinecap.regions.importers.importer import FeatureImporter
from refinecap.regions.inputs import (
    DEMO_INPUT_ERROR,
    DEMO_WEIGHTS,
    list_feature_files,
    parse_zoo_name,
)
from refinecap.regions.reuse import (
    compute_row_digest,
    copy_matching_rows,
    link_identical_store,
    open_matching_stores,
)
from refinecap.regions.store import (
    FeatureStore,
    Regions,
    compute_store_bytes,
    create_store,
    open_row_writer,
)
from refinecap.scratch import compute_scratch_key

_MAX_REPORTED_FAILURES = 10
_COCO_2014_PATTERN = re.compile(r"COCO_(train|val)2014_\d+")


@dataclass(frozen=True)
class ExtractionJob:
    ids: list[str]
    digests: list[str]
    """Digest of each row's input. A completed row is reused for any image with the same digest."""
    max_regions: int
    feature_width: int
    identity: dict[str, Any]
    cache_key_inputs: object
    """Other values that affect the rows. They are hashed into the scratch directory's key."""
    compute_regions: Callable[[Sequence[int]], Iterator[Regions | UserError]]
    """Yields one result per row index, in order."""


def create_import_job(images: Sequence[ImageFile], extract: ExtractParams) -> ExtractionJob:
    files = list_feature_files(extract.file or "")
    importer = FeatureImporter(files, images, extract.regions)
    return ExtractionJob(
        [str(image.id) for image in images],
        [hash_json(entry.name) for entry in importer.entries],
        extract.regions,
        importer.identity["width"],
        importer.identity,
        compute_scratch_key(["regions"], compute_cached_digests(files)),
        importer.read_regions,
    )


def create_extraction_job(
    image_list: ImageManifest,
    image_directory: Path,
    extract: ExtractParams,
    runtime: RuntimeParams,
    hardware: Hardware,
) -> ExtractionJob:
    from refinecap.regions.loading import open_extractor

    images = image_list.images
    if extract.source == "detector":
        if extract.weights == DEMO_WEIGHTS and not image_list.is_demo:
            raise UserError(f"data.root is not the demo dataset, but {DEMO_INPUT_ERROR}")
        _warn_about_data_leakage(images, extract)
    extractor = open_extractor(extract, hardware)
    extractor.batch_size = runtime.images_at_once or extractor.batch_size
    files = [HashedImageFile(image_directory / image.file, image.digest) for image in images]

    def compute_regions(rows: Sequence[int]) -> Iterator[Regions | UserError]:
        return extractor.extract_regions((files[row] for row in rows), runtime.workers)

    return ExtractionJob(
        [str(image.id) for image in images],
        [compute_row_digest(file.path, file.digest or "") for file in files],
        extract.regions,
        extractor.feature_width,
        extractor.identity,
        compute_scratch_key(["regions"]),  # after an edit, unfinished rows get the spot check
        compute_regions,
    )


def _warn_about_data_leakage(images: Sequence[ImageFile], extract: ExtractParams) -> None:
    zoo_names = (parse_zoo_name(name) or "" for name in (extract.weights, extract.config or ""))
    if any(name.startswith("COCO") for name in zoo_names) and any(
        _COCO_2014_PATTERN.search(image.file) for image in images
    ):
        log_message(
            "NOTE: the COCO detectors in detectron2's model zoo were trained on train2017, which "
            "contains most of the Karpathy validation and test images. Scores from their regions "
            "are not comparable with published ones; presets/coco.yaml uses the Visual Genome "
            "detector."
        )


def run_job(
    job: ExtractionJob, output_path: Path, hardware: Hardware, earlier_paths: Sequence[Path] = ()
) -> None:
    """Write the store, reusing the valid rows of the stores at `earlier_paths` that match `job`."""
    scratch_key = hash_json(job.identity, job.max_regions, job.cache_key_inputs)[:16]
    image_count, is_main_process = len(job.ids), hardware.is_main_process
    with hardware.lock_scratch_directory("extract", scratch_key) as scratch_directory:
        scratch_path = scratch_directory / f"{hash_json(job.ids)[:16]}.h5"
        is_linked = is_main_process and any(
            link_identical_store(store, job.ids, job.digests, job.max_regions, output_path)
            for store in open_matching_stores(earlier_paths, job.identity, job.feature_width)
        )
        if hardware.all_gather(is_linked)[0]:
            _log_reuse(job, image_count)
            return
        pending_rows = hardware.all_gather(
            _prepare_scratch_store(job, scratch_path, output_path, earlier_paths)
            if is_main_process
            else []
        )[0]
        failures = _write_pending_rows(job, scratch_path, pending_rows, hardware)
        if is_main_process and failures:
            raise UserError(_format_failures(failures, image_count))
        if is_main_process:
            with replace_atomically(output_path) as temporary_path:
                temporary_path.unlink(missing_ok=True)  # it may be a hard link to DVC's cache
                shutil.move(scratch_path, temporary_path)


def _write_pending_rows(
    job: ExtractionJob, scratch_path: Path, pending_rows: list[int], hardware: Hardware
) -> list[str]:
    """Compute each distinct input once, sharded across ranks. Return the error messages."""
    row_by_digest = {job.digests[row]: row for row in reversed(pending_rows)}
    unique_rows = sorted(row_by_digest.values())
    shard_size = -(-len(unique_rows) // hardware.world_size)
    local_rows = unique_rows[hardware.rank * shard_size : (hardware.rank + 1) * shard_size]
    failures_by_rank = hardware.all_gather(_write_rows(job, scratch_path, local_rows))
    failures = [message for messages in failures_by_rank for message in messages]
    if not hardware.is_main_process:
        return failures
    if duplicate_rows := sorted(set(pending_rows) - set(unique_rows)):
        with open_row_writer(scratch_path) as writer:
            failed_rows = copy_matching_rows(writer.store, writer, job.digests, duplicate_rows)
        failures += _write_rows(job, scratch_path, failed_rows)
    if hardware.world_size > 1 and not failures:
        # A network file system can lose a write to a page that spans two hosts' shards.
        failures = _write_rows(job, scratch_path, _find_pending_rows(job, scratch_path))
    return failures


def _log_reuse(job: ExtractionJob, reused_count: int) -> None:
    log_message(
        f"Reusing the stored features of {reused_count:,} of {len(job.ids):,} images. After a "
        "subtle edit to the extractor, increment CODE_REVISION in refinecap/regions/extractor.py."
    )


def _format_failures(failures: list[str], image_count: int) -> str:
    lines = failures[:_MAX_REPORTED_FAILURES]
    if omitted_count := len(failures) - len(lines):
        lines.append(f"... and {omitted_count:,} more")
    return (
        f"{len(failures):,} of {image_count:,} images failed. Completed rows are preserved; "
        "repair or remove these images and run again:\n  " + "\n  ".join(lines)
    )


def _prepare_scratch_store(
    job: ExtractionJob, scratch_path: Path, output_path: Path, earlier_paths: Sequence[Path]
) -> list[int]:
    """Create the store at `scratch_path` unless it is valid, and return its pending rows."""
    if not _is_valid_store(scratch_path):
        create_store(scratch_path, job.ids, job.max_regions, job.feature_width, job.identity)
    total_bytes = compute_store_bytes(len(job.ids), job.max_regions, job.feature_width)
    unallocated_bytes = total_bytes - 512 * scratch_path.stat().st_blocks
    require_disk_space(scratch_path.parent, unallocated_bytes, "the rest of the feature store")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    if output_path.parent.stat().st_dev != scratch_path.stat().st_dev:
        require_disk_space(output_path.parent, total_bytes, "the feature file")
    pending_rows = _find_pending_rows(job, scratch_path)
    # Any other store in this directory is from an unfinished run with different image ids.
    stale_paths = sorted(set(scratch_path.parent.glob("*.h5")) - {scratch_path})
    with open_row_writer(scratch_path) as writer:
        for store in open_matching_stores(stale_paths, job.identity, job.feature_width):
            pending_rows = copy_matching_rows(store, writer, job.digests, pending_rows)
        if completed_count := len(job.ids) - len(pending_rows):
            log_message(f"Resuming: {completed_count:,} of {len(job.ids):,} images are complete.")
        for store in open_matching_stores(earlier_paths, job.identity, job.feature_width):
            pending_rows = copy_matching_rows(store, writer, job.digests, pending_rows)
    if reused_count := len(job.ids) - completed_count - len(pending_rows):
        _log_reuse(job, reused_count)
    for stale_path in stale_paths:
        stale_path.unlink()
    return pending_rows


def _is_valid_store(path: Path) -> bool:
    try:
        FeatureStore(path, verify_rows=False)
    except UserError:
        return False
    return True


def _find_pending_rows(job: ExtractionJob, scratch_path: Path) -> list[int]:
    store = FeatureStore(scratch_path, verify_rows=False)
    stored_digests = store.list_digests()
    started_rows = [row for row, digest in enumerate(job.digests) if digest == stored_digests[row]]
    completed_rows = {
        row
        for row, regions in zip(started_rows, store.read_rows(started_rows), strict=True)
        if regions
    }
    return [row for row in range(len(job.ids)) if row not in completed_rows]


def _write_rows(job: ExtractionJob, scratch_path: Path, rows: list[int]) -> list[str]:
    """Compute and write `rows`. Return one error message per failed row."""
    failures: list[str] = []
    if not rows:
        return failures
    with (
        open_row_writer(scratch_path) as writer,
        track_progress(rows, "extracting", "images") as progress_bar,
    ):
        for row, result in zip(progress_bar, job.compute_regions(rows), strict=True):
            if isinstance(result, Regions):
                writer.write_row(row, result, job.digests[row])
                continue
            failures.append(str(result))
            if len(failures) == 1:
                log_message(f"\n{result} Continuing with the remaining images.")
    return failures
