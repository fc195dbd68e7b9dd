"""The report page of one run: scores, diagnostics, training curves and test images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from refinecap.report.charts import Chart
from refinecap.report.gallery import Gallery
from refinecap.report.page import write_page

MetricTable = Mapping[str, Mapping[str, float]]
"""Maps each name in `_COLUMN_NAMES` to a flat {metric: value} mapping."""

_COLUMN_NAMES = ("xe_val", "scst_val", "xe_test", "scst_test")
_SUMMARY_METRICS = ("CIDEr-D", "BLEU-4", "METEOR", "ROUGE-L", "SPICE")
_ROW_LABELS = {
    "length": "mean length",
    "cut": "truncated captions",
    "distinct": "distinct captions",
    "copied": "copied from training",
}


def write_report(
    path: Path,
    gallery: Gallery,
    scores: MetricTable,
    diagnostics: MetricTable,
    charts: Sequence[Chart],
    workers: int = 2,
    leakage_warnings: Sequence[str] = (),
) -> None:
    """Write the report page. `gallery` holds the test images, with systems ordered (XE, SCST)."""
    split = "test" if scores["scst_test"] else "val"
    xe_scores, scst_scores = scores[f"xe_{split}"], scores[f"scst_{split}"]
    summary_scores = {
        metric: (xe_scores[metric], scst_scores[metric])
        for metric in _SUMMARY_METRICS
        if metric in xe_scores and metric in scst_scores
    }
    write_page(
        path,
        "report.html",
        gallery,
        workers,
        summary_split=split,
        summary_scores=summary_scores,
        scores=_build_table_rows(scores),
        diagnostics=_build_table_rows(diagnostics),
        charts=charts,
        leakage_warnings=leakage_warnings,
    )


def _build_table_rows(table: MetricTable) -> dict[str, list[float | None]]:
    columns = [table.get(name, {}) for name in _COLUMN_NAMES]
    # "references" is a digest for `dvc metrics diff`, not a number.
    metrics = [metric for column in columns for metric in column if metric != "references"]
    return {
        _ROW_LABELS.get(metric, metric.replace("_", " ")): [
            column.get(metric) for column in columns
        ]
        for metric in metrics
    }
