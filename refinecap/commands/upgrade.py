"""`refinecap upgrade`"""

import click

from refinecap.console import Command, log_message


@click.command(cls=Command)
def upgrade() -> None:
    """Update the current project's dvc.yaml, stages/, presets/ and params.yaml for this release.

    Your edits are merged with the release's changes, and params.yaml keeps its values and comments.
    Nothing is committed.
    """
    from refinecap.project.dvc_cli import require_project_root
    from refinecap.project.upgrade import upgrade_project

    if upgrade_project(require_project_root()):
        log_message("Upgraded. Review the changes with `git diff HEAD`, then run `dvc repro`.")
    else:
        log_message("The project is up to date.")
