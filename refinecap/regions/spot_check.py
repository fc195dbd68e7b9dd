"""Detect edited extractor code, which the identity does not record, before features are reused."""

from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from refinecap.console import log_message
from refinecap.errors import UserError
from refinecap.regions.extraction import ExtractionJob
from refinecap.regions.reuse import open_matching_stores
from refinecap.regions.store import Regions

# A detector's regions can swap at a near tie, so one matching image of several is enough.
_MAX_PROBE_COUNT = 3
_RELATIVE_TOLERANCE = 0.05  # above the difference between bfloat16 and float32


def select_reproducible_stores(job: ExtractionJob, paths: Sequence[Path]) -> list[Path]:
    """Return the stores at `paths` whose features the current code still computes."""

    @cache
    def compute_regions(row: int) -> Regions | UserError:
        (result,) = job.compute_regions([row])
        return result

    selected_paths = []
    for store in open_matching_stores(paths, job.identity, job.feature_width):
        stored_rows = {digest: row for row, digest in enumerate(store.list_digests()) if digest}
        shared_rows = [row for row, digest in enumerate(job.digests) if digest in stored_rows]
        stored_regions = store.read_rows(stored_rows[job.digests[row]] for row in shared_rows)
        comparisons = (
            _is_close(stored, computed)
            for row, stored in zip(shared_rows, stored_regions, strict=True)
            if stored is not None and isinstance(computed := compute_regions(row), Regions)
        )
        if any(islice(comparisons, _MAX_PROBE_COUNT)):
            selected_paths.append(store.path)
        elif shared_rows:
            log_message(f"Not reusing {store.path}: the extractor now computes other features.")
    return selected_paths


def _is_close(stored: Regions, computed: Regions) -> bool:
    if stored.features.shape != computed.features.shape:
        return False
    expected = stored.features.astype(np.float32)
    error = np.linalg.norm(computed.features - expected)
    return bool(error <= _RELATIVE_TOLERANCE * np.linalg.norm(expected))
