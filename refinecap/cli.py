"""The `refinecap` command."""

import click

from refinecap.commands.caption import caption
from refinecap.commands.check import check
from refinecap.commands.compare import compare
from refinecap.commands.init import init
from refinecap.commands.rerun import rerun
from refinecap.commands.score import score
from refinecap.commands.study import study
from refinecap.commands.upgrade import upgrade


@click.group(commands=[caption, check, compare, init, rerun, score, study, upgrade])
@click.version_option(package_name="refinecap")
def main() -> None:
    """Concept-aware image captioning, from photos to exact scores."""
