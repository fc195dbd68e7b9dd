"""`refinecap check`: validate a dataset and print its statistics."""

import json
from pathlib import Path
from typing import Any

import click

from refinecap.console import Command
from refinecap.errors import UserError

_SPLIT_FRACTION = click.FloatRange(0, 0.5, min_open=True, max_open=True)


@click.command(cls=Command)
@click.argument("root", metavar="DATA", type=click.Path(exists=True))
@click.option(
    "--params",
    "params_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Read the parameters below from this file. Default: the photos preset, as `init` does.",
)
@click.option(
    "--images", type=click.Path(exists=True, file_okay=False), help="Overrides data.images."
)
@click.option("--image-column", help="Overrides data.image_column.")
@click.option(
    "--caption-column",
    "caption_columns",
    multiple=True,
    help="Overrides data.caption_columns. Repeat for multiple columns.",
)
@click.option("--val-share", type=_SPLIT_FRACTION, help="Overrides data.val_share.")
@click.option("--test-share", type=_SPLIT_FRACTION, help="Overrides data.test_share.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="Overrides data.seed.")
@click.option("--pipeline", help="Overrides text.pipeline.")
@click.option("--min-count", type=click.IntRange(1), help="Overrides text.min_count.")
@click.option("--max-words", type=click.IntRange(1, 200), help="Overrides text.max_words.")
@click.option(
    "--no-images", is_flag=True, help="Do not require image files, as with imported features."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every problem.")
def check(params_file: Path | None, no_images: bool, as_json: bool, **options: Any) -> None:
    """Validate a dataset, and print its statistics and problems.

    DATA is a directory or an annotation file. The exit status is 1 if any problem is fatal.
    """
    from refinecap.params import load_params
    from refinecap.project.creation import PHOTOS_PRESET
    from refinecap.project.inspection import format_inspection, inspect_dataset

    params = load_params(params_file or PHOTOS_PRESET)
    overrides = {name: value for name, value in options.items() if value not in (None, ())}
    data = params.data.model_copy(
        update=_select_section_overrides(overrides, params.data.model_dump())
    )
    text = params.text.model_copy(
        update=_select_section_overrides(overrides, params.text.model_dump())
    )
    needs_images = not no_images and params.extract.source != "file"
    dataset, statistics = inspect_dataset(data, text, needs_images, params.xe.start_from)
    click.echo(json.dumps(statistics) if as_json else format_inspection(dataset, statistics, text))
    if dataset.problems.has_fatal:
        raise UserError("The dataset failed validation. Correct the fatal problems listed above.")


def _select_section_overrides(overrides: dict[str, Any], section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in overrides.items() if name in section}
