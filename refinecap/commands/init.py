"""`refinecap init`"""

import shlex
from pathlib import Path

import click

from refinecap.console import Command, log_message


@click.command(cls=Command)
@click.argument("directory", type=click.Path(path_type=Path))
@click.option(
    "--data",
    "data_root",
    type=click.Path(exists=True, path_type=Path),
    help="A directory of captioned images, or an annotation file. Default: the demo.",
)
def init(directory: Path, data_root: Path | None) -> None:
    """Create a project, with git and DVC initialised, in a new or empty directory."""
    from refinecap.project.creation import create_project

    create_project(directory, data_root)
    log_message(f"The project is ready. Next:\n  cd {shlex.quote(str(directory))}\n  dvc repro")
