"""`refinecap caption`: captions and top concepts for new images."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from refinecap.console import Command, escape_control_characters, track_progress
from refinecap.errors import UserError

if TYPE_CHECKING:
    from refinecap.captioning.captioner import Description

_PATH_TYPE = click.Path(path_type=Path)


@click.command(cls=Command)
@click.argument("model", type=_PATH_TYPE)
@click.argument("images", metavar="IMAGE_OR_DIRECTORY...", nargs=-1, required=True, type=_PATH_TYPE)
@click.option("--beam", type=int, help="Beam width.  [default: the model's validation.beam]")
@click.option("--length-penalty", type=float, help="Higher values favour longer captions.")
@click.option("--n-best", type=int, help="Number of captions per image.  [default: 1]")
@click.option("--no-repeat", type=int, metavar="N", help="Block repeated n-grams of size N.")
@click.option("--sample", is_flag=True, help="Use sampling. Implied by the next three options.")
@click.option("--temperature", type=float, help="Softmax temperature. Higher is more random.")
@click.option("--top-k", type=int, help="Sample from the K most probable words.")
@click.option("--top-p", type=float, help="Sample from the top words of cumulative probability P.")
@click.option("--seed", type=int, help="Random seed for sampling.  [default: 0]")
@click.option("--concepts", type=int, help="Number of concepts to print.  [default: 5]")
@click.option(
    "--ensemble", type=_PATH_TYPE, multiple=True, help="Additional model file. Repeatable."
)
@click.option(
    "--extractor", help="Parameter file or weights, if the model file cannot locate its extractor."
)
@click.option(
    "--project-directory",
    type=_PATH_TYPE,
    help="The project whose extensions/ the model needs. Runs the code there.",
)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option("--precision", type=click.Choice(["auto", "fp32"]), default="auto")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def caption(
    model: Path,
    images: Sequence[Path],
    ensemble: Sequence[Path],
    extractor: str | None,
    project_directory: Path | None,
    device: Any,
    precision: Any,
    as_json: bool,
    **options: Any,
) -> None:
    """Caption image files and directories with a model file."""
    from refinecap.captioning.captioner import Captioner

    files = [file for path in images for file in _list_image_files(path)]
    captioner = Captioner.load([model, *ensemble], extractor, device, precision, project_directory)
    explicit_options = {name: value for name, value in options.items() if value is not None}
    records, failure_count = [], 0
    results = captioner.stream(files, **explicit_options)
    with track_progress(results, "captioning", "images", len(files)) as progress_bar:
        progress_bar.leave = False
        for file, result in zip(files, progress_bar, strict=True):
            progress_bar.clear()
            if isinstance(result, UserError):
                failure_count += 1
                click.echo(escape_control_characters(f"Skipped: {result}"), err=True)
            elif as_json:
                records.append(_build_json_record(file, result))
            else:
                click.echo(escape_control_characters("\n".join(_format_description(file, result))))
    if as_json:
        click.echo(json.dumps(records, indent=2))
    if failure_count:
        raise UserError(f"{failure_count} of {len(files)} images could not be captioned.")


def _list_image_files(path: Path) -> list[Path]:
    from refinecap.datasets.file_listing import list_files
    from refinecap.datasets.image_ids import is_image_name

    if not path.is_dir():
        return [path]
    image_paths = sorted(path / file for file in list_files(path) if is_image_name(file))
    if not image_paths:
        raise UserError(f"No image files in {path}. Pass an image file or a directory of images.")
    return image_paths


def _build_json_record(file: Path, description: Description) -> dict[str, Any]:
    return {
        "image": str(file),
        "caption": description.caption,
        "concepts": {concept.word: concept.confidence for concept in description.concepts},
        "regions": {
            concept.word: {"region": concept.region, "box": concept.box}
            for concept in description.concepts
        },
        "candidates": list(map(asdict, description.candidates)),
    }


def _format_description(file: Path, description: Description) -> Iterator[str]:
    yield click.format_filename(file)
    for candidate in description.candidates:
        score = f"{candidate.log_probability:7.2f}  " if len(description.candidates) > 1 else ""
        yield f"  {score}{candidate.caption}{' [cut]' if candidate.cut else ''}"
    for concept in description.concepts:
        box = " ".join(f"{coordinate:.0f}" for coordinate in concept.box or ())
        yield f"    {concept.confidence:.2f}  {concept.word:<14} {box and f'box {box}'}".rstrip()
