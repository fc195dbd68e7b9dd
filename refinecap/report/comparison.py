"""The per-image comparison page of two runs, equivalent to the paper's qualitative figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from refinecap.report.gallery import Gallery
from refinecap.report.page import write_page


def write_comparison(
    path: Path,
    gallery: Gallery,
    differences: Mapping[str, Mapping[str, float]],
    notes: Sequence[str] = (),
) -> None:
    """Write the comparison page for `gallery.systems`, ordered (A, B).

    `differences` is the output of `refinecap compare --json`: a, b, low, high and p per metric.
    `notes` are rendered below that table: for example, the significance test's result and the
    sources of variance that it covers.
    """
    max_abs_bound = max(
        (abs(row[bound]) for row in differences.values() for bound in ("low", "high")), default=0
    )
    write_page(
        path,
        "comparison.html",
        gallery,
        differences=differences,
        notes=notes,
        max_abs_bound=max_abs_bound or 1,
    )
