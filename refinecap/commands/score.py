"""`refinecap score`"""

import json
from pathlib import Path

import click

from refinecap.console import Command, log_message
from refinecap.metrics.names import METRICS_HELP, TOKENIZER_CHOICES, TOKENIZER_HELP, parse_metrics


@click.command(cls=Command)
@click.argument("captions", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("references", type=click.Path(exists=True, path_type=Path))
@click.option("--metrics", metavar="LIST", help=METRICS_HELP)
@click.option(
    "--tokenizer", type=click.Choice(TOKENIZER_CHOICES), default="auto", help=TOKENIZER_HELP
)
@click.option("--split", help="Reference split. Default: the split that the captions cover.")
@click.option("--json", "as_json", is_flag=True, help="Print the unrounded scores as JSON.")
def score(
    captions: Path,
    references: Path,
    metrics: str | None,
    tokenizer: str,
    split: str | None,
    as_json: bool,
) -> None:
    """Score captions, with pycocoevalcap's metrics.

    CAPTIONS has one caption per image, in COCO's result format or as a table. REFERENCES is an
    annotation file or a dataset directory.
    """
    from refinecap.datasets.references import read_references
    from refinecap.metrics.evaluation import build_signature, evaluate_systems, resolve_tokenizer
    from refinecap.metrics.inputs.results import match_results, read_results
    from refinecap.metrics.scorer import Scorer

    metric_names = None if metrics is None else parse_metrics(metrics)
    results, images = read_results(captions), read_references(references)
    matched = match_results(results, images, split)
    scorer = Scorer(matched.references, resolve_tokenizer(tokenizer, images, [results]))
    scores = evaluate_systems([(scorer, matched.captions)], metric_names)[0].corpus
    signature_line = f"Signature: {build_signature(scorer, scores)}"
    if as_json:
        click.echo(json.dumps(scores))
        log_message(signature_line)
    else:
        for name, value in scores.items():
            click.echo(f"{name:<8} {value:.5f}")
        click.echo(signature_line)
