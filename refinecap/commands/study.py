"""`refinecap study`"""

import json
import re

import click

from refinecap.console import Command
from refinecap.metrics.names import METRICS, parse_metrics

_HEADS = ("paper", "evidence")


def _parse_seeds(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    seeds = [click.IntRange(0, 2**32 - 1)(seed, option) for seed in re.findall(r"[^,;\s]+", text)]
    if not seeds or len(set(seeds)) < len(seeds):
        raise click.BadParameter("list each seed once, as in 0,1,2.")
    return seeds


@click.command(cls=Command)
@click.option("--seeds", default="0,1,2", show_default=True, metavar="LIST", callback=_parse_seeds)
@click.option(
    "--head",
    "heads",
    type=click.Choice(_HEADS, case_sensitive=False),
    multiple=True,
    default=_HEADS,
    help="Compare only this head with the plain model. Default: both.",
)
@click.option(
    "-S",
    "--set",
    "assignments",
    multiple=True,
    metavar="[VARIANT:]KEY=VALUE",
    help="Override a parameter for all variants or for one, as in plain:xe.lr=1e-3. Repeatable.",
)
@click.option(
    "--jobs",
    "job_count",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="Number of concurrent experiments. CPU threads are divided among them.",
)
@click.option(
    "--split",
    type=click.Choice(["val", "test"], case_sensitive=False),
    default="val",
    show_default=True,
    help="Model selection on test scores inflates them, so use test only for the final result.",
)
@click.option(
    "--metrics",
    metavar="LIST",
    help=f"A subset of {','.join(METRICS)}. Default: all but SPICE; METEOR only if score.meteor.",
)
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def study(
    seeds: list[int],
    heads: tuple[str, ...],
    assignments: tuple[str, ...],
    job_count: int,
    split: str,
    metrics: str | None,
    markdown: bool,
    as_json: bool,
) -> None:
    """Train the plain model and both concept heads, and compare them.

    The variants are plain (model.refine=false), paper and evidence (model.head). Each runs once
    per seed, through DVC's queue, on the project's params.yaml. Finished runs are reused, so repeat
    the command to resume after a kill, to add seeds, or to evaluate another split.
    """
    from refinecap.project.study import run_study

    if markdown and as_json:
        raise click.UsageError("Choose one of --markdown and --json.")
    metric_names = None if metrics is None else parse_metrics(metrics)
    result = run_study(
        list(dict.fromkeys(heads)), seeds, assignments, job_count, split, metric_names
    )
    if as_json:
        click.echo(json.dumps(result.to_dict()))
    else:
        click.echo(result.format_tables("markdown" if markdown else "text"))
