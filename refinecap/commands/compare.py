"""`refinecap compare`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from refinecap.console import Command, log_message
from refinecap.metrics.names import METRICS_HELP, TOKENIZER_CHOICES, TOKENIZER_HELP, parse_metrics

if TYPE_CHECKING:
    from refinecap.metrics.tables import TableStyle


@click.command(cls=Command)
@click.argument("a")
@click.argument("b")
@click.option(
    "--references",
    type=click.Path(exists=True, path_type=Path),
    help="An annotation file or a dataset directory. Default: each revision's manifest.",
)
@click.option(
    "--split",
    type=click.Choice(["train", "val", "test"], case_sensitive=False),
    help="Default: test for revisions; for files, the split that they cover.",
)
@click.option(
    "--model",
    type=click.Choice(["xe", "scst"], case_sensitive=False),
    default="scst",
    show_default=True,
    help="Model whose captions are read from a revision. HEAD:xe overrides it for one run.",
)
@click.option("--metrics", metavar="LIST", help=METRICS_HELP)
@click.option(
    "--tokenizer", type=click.Choice(TOKENIZER_CHOICES), default="auto", help=TOKENIZER_HELP
)
@click.option("--resamples", type=click.IntRange(100, 1_000_000), default=10_000, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, help="Random seed of the bootstrap.")
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
@click.option("--latex", is_flag=True, help="Print the table as LaTeX.")
@click.option("--json", "as_json", is_flag=True, help="Print each metric's a, b, low, high and p.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write an HTML page with the per-image captions of each system's first run.",
)
def compare(
    a: str,
    b: str,
    references: Path | None,
    split: str | None,
    model: str,
    metrics: str | None,
    tokenizer: str,
    resamples: int,
    seed: int,
    markdown: bool,
    latex: bool,
    as_json: bool,
    html: Path | None,
) -> None:
    """Test whether B scores differently from A.

    Each is a caption file, a DVC experiment, a git revision or `workspace`. Pass a comma-separated
    list of runs, one per seed, to include between-seed variance in the confidence interval.
    """
    from refinecap.metrics.comparison import compare_runs
    from refinecap.metrics.tables import difference_table, escape_cell

    if markdown + latex + as_json > 1:
        raise click.UsageError("Choose one of --markdown, --latex and --json.")
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError(f"--html is an output path and must end in .html; got {html}.")
    comparison = compare_runs(
        _parse_run_names(a),
        _parse_run_names(b),
        references=references,
        split=split,
        model=model,
        metrics=None if metrics is None else parse_metrics(metrics),
        resamples=resamples,
        seed=seed,
        tokenizer=tokenizer,
    )
    notes = [f"A: {a}", f"B: {b}", comparison.verdict, comparison.interval_note]
    notes.append(f"Signature: {comparison.signature}")
    style: TableStyle = "markdown" if markdown else "latex" if latex else "text"
    if as_json:
        click.echo(json.dumps(comparison.to_dict()))
        log_message("\n".join(notes))
    else:
        click.echo(difference_table(comparison.differences, style) + "\n")
        line_prefix = {"text": "", "markdown": "- ", "latex": "% "}[style]
        for note in notes:
            click.echo(line_prefix + escape_cell(note, "markdown" if markdown else "text"))
    if html:
        from refinecap.report.comparison import write_comparison
        from refinecap.report.comparison_gallery import build_comparison_gallery

        write_comparison(html, build_comparison_gallery(comparison), comparison.to_dict(), notes)
        log_message(f"Wrote {html}.")


def _parse_run_names(argument: str) -> list[str]:
    if Path(argument).is_file():  # a file name may contain a comma
        return [argument]
    return [name.strip() for name in argument.split(",") if name.strip()]
