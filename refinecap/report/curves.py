"""Charts of the paper's training curves, read from the stages' CSVs, and of concept calibration."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from refinecap.errors import UserError
from refinecap.formats import format_rerun_hint
from refinecap.metrics.diagnostics.concepts import compute_calibration_curve
from refinecap.predictions import Predictions
from refinecap.report.charts import Axis, Chart, Line, Point
from refinecap.text.corpus import Corpus

_MIN_BIN_COUNT = 10
"""Calibration bins with fewer samples are omitted: their frequency estimate is too noisy."""

Curves = Mapping[tuple[str, str], Sequence[Point]]
"""Maps (phase, column) to (epoch, value) pairs."""

_PHASE_COLORS = {"tags": "muted", "xe": "system-a", "scst": "system-b"}
_PHASE_LABELS = {"tags": "Tag pre-training", "xe": "XE", "scst": "SCST"}
_COMPONENT_TITLES = {"loss": "Auxiliary loss", "reward": "Reward"}
"""Each column named `loss/NAME` or `reward/NAME` gets its own chart."""
# Maps a chart title to one (label, phase, column, dashed) tuple per line.
_CHART_SPECS = {
    **{
        f"Validation {metric}": [
            (label, phase, metric, False) for phase, label in _PHASE_LABELS.items()
        ]
        for metric in ("CIDEr-D", "BLEU-1", "BLEU-4")
    },
    "Tag pre-training loss": [
        ("Validation", "tags", "val_loss", False),
        ("Training", "tags", "loss", True),
    ],
    "Loss": [
        ("XE validation", "xe", "val_loss", False),
        ("XE training", "xe", "loss", True),
        ("SCST validation", "scst", "val_loss", False),
    ],
    "SCST reward": [("Reward", "scst", "reward", False), ("Baseline", "scst", "baseline", True)],
}


def read_curves(paths: Sequence[Path]) -> Curves:
    curves: dict[tuple[str, str], list[Point]] = {}
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            try:
                for row in csv.DictReader(file):
                    epoch, phase = float(row.pop("epoch")), row.pop("phase")
                    for column, cell in row.items():
                        if cell and math.isfinite(value := float(cell)):
                            curves.setdefault((phase, column), []).append((epoch, value))
            except (KeyError, TypeError, ValueError) as error:
                hint = format_rerun_hint("scst" if path.name.startswith("scst") else "xe")
                raise UserError(
                    f"Cannot parse {path} as a training curve CSV ({error}). {hint}"
                ) from error
    return curves


def build_training_charts(curves: Curves) -> list[Chart]:
    chart_specs = dict(_CHART_SPECS)
    for _, column in curves:
        prefix, _, name = column.partition("/")
        if name and prefix in _COMPONENT_TITLES:
            chart_specs[f"{_COMPONENT_TITLES[prefix]}: {name}"] = [
                (label, phase, column, False) for phase, label in _PHASE_LABELS.items()
            ]
    charts = []
    for title, line_specs in chart_specs.items():
        lines = [
            Line(label, _PHASE_COLORS[phase], curves[phase, column], dashed)
            for label, phase, column, dashed in line_specs
            if (phase, column) in curves
        ]
        if lines:
            epochs, values = zip(*(point for line in lines for point in line.points), strict=True)
            x_axis = Axis.from_values("Epoch", epochs, integer_ticks=True)
            charts.append(Chart(title, x_axis, Axis.from_values("", values), lines))
    return charts


def build_calibration_chart(
    split: str, corpus: Corpus, predictions_by_phase: Mapping[str, Predictions]
) -> Chart | None:
    """Build a reliability diagram per phase: concept confidence against frequency in references."""
    row_by_id = {str(image_id): row for row, image_id in enumerate(corpus.ids)}
    lines = []
    for phase, predictions in predictions_by_phase.items():
        rows = np.array([row_by_id[str(image_id)] for image_id in predictions.ids], dtype=np.int64)
        has_references = np.diff(corpus.image_starts)[rows] > 0
        confidences = predictions.confidences[has_references]
        if not confidences.size:
            continue
        labels = corpus.compute_concept_labels(predictions.vocabulary, rows[has_references])
        bins = compute_calibration_curve(confidences, labels)
        points = np.column_stack([bins.confidence, bins.frequency])[bins.count >= _MIN_BIN_COUNT]
        lines.append(Line(_PHASE_LABELS[phase], _PHASE_COLORS[phase], points.tolist()))
    if not lines:
        return None
    x_axis = Axis.from_values("Confidence", (0, 1))
    y_axis = Axis.from_values("Frequency in references", (0, 1))
    return Chart(f"Concept calibration ({split})", x_axis, y_axis, lines, show_diagonal=True)
