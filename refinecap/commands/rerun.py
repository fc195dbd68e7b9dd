"""`refinecap rerun`"""

import click

from refinecap.console import Command, log_message


@click.command(cls=Command)
@click.argument("stage")
def rerun(stage: str) -> None:
    """Run one stage again, to replace a corrupt output and its copy in DVC's cache."""
    from refinecap.project.dvc_cli import require_project_root
    from refinecap.project.regeneration import rerun_stage

    rerun_stage(require_project_root(), stage)
    log_message(f"Regenerated the outputs of {stage}. Run `dvc repro` to continue.")
