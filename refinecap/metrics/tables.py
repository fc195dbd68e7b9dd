"""Score tables as aligned text, Markdown or LaTeX."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from refinecap.metrics.statistics.significance import Difference

TableStyle = Literal["text", "markdown", "latex"]

_LATEX_SYMBOL_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum"}
_LATEX_SYMBOL_NAMES |= {"<": "less", ">": "greater", "|": "bar"}


def difference_table(differences: Mapping[str, Difference], style: TableStyle = "text") -> str:
    """Format one row per metric: both scores, B - A, its confidence interval and p-value."""
    rows = [
        [
            metric,
            f"{difference.a:.4f}",
            f"{difference.b:.4f}",
            f"{difference.b - difference.a:+.4f}",
            f"[{difference.low:+.4f}, {difference.high:+.4f}]",
            "<0.001" if difference.p < 0.001 else f"{difference.p:.3f}",
        ]
        for metric, difference in differences.items()
    ]
    return format_table(["Metric", "A", "B", "B - A", "95% interval", "p"], rows, style)


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], style: TableStyle = "text"
) -> str:
    """Format a table with the first column left-aligned and the others right-aligned."""
    cells = [[escape_cell(cell, style) for cell in row] for row in (header, *rows)]
    label_width, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    padded_rows = [
        [label.ljust(label_width), *map(str.rjust, values, widths, strict=True)]
        for label, *values in cells
    ]
    if style == "markdown":
        padded_rows.insert(1, ["-" * label_width, *("-" * (width - 1) + ":" for width in widths)])
        return "\n".join(f"| {' | '.join(row)} |" for row in padded_rows)
    if style == "latex":
        header_line, *body = (" & ".join(row) + r" \\" for row in padded_rows)
        begin_line = rf"\begin{{tabular}}{{l{'r' * len(widths)}}}"
        return "\n".join(
            [begin_line, r"\hline", header_line, r"\hline", *body, r"\hline", r"\end{tabular}"]
        )
    return "\n".join("  ".join(row) for row in padded_rows)


def escape_cell(text: str, style: TableStyle) -> str:
    """Collapse whitespace in `text` and escape the markup characters of `style`."""
    text = " ".join(text.split())
    if style == "markdown":
        return re.sub(r"[\\`*_|~&$]|<(?!\d)|\](?=\()", r"\\\g<0>", text)
    if style == "latex":
        return re.sub(r"[\\~^<>|&%$#_{}]", lambda match: _escape_latex_character(match[0]), text)
    return text


def _escape_latex_character(character: str) -> str:
    if character in _LATEX_SYMBOL_NAMES:
        return rf"\text{_LATEX_SYMBOL_NAMES[character]}{{}}"
    return f"\\{character}"
