"""Regenerate a stage's outputs, replacing their corrupt copies in DVC's cache."""

import hashlib
from pathlib import Path

import yaml

from refinecap.console import log_message
from refinecap.errors import UserError
from refinecap.project.dvc_cli import capture_dvc_output, run_dvc
from refinecap.project.recovery import repair_lock_files


def rerun_stage(root: Path, stage: str) -> None:
    """Run only `stage`, even if it is up to date.

    `dvc repro --force` is not enough. An output is a hard link to its cache object, so both are
    corrupt, and DVC replaces a new output with the existing object of that hash, unverified.
    """
    repair_lock_files(root)
    run_dvc(root, "repro", "--force", "--single-item", "--no-commit", stage)
    object_directory = root / capture_dvc_output(root, "cache", "dir").rstrip("\n") / "files/md5"
    for object_id in _list_object_ids(root, stage):
        path = object_directory / object_id[:2] / object_id[2:]
        if path.is_file() and _compute_md5(path) != object_id.removesuffix(".dir"):
            path.unlink()
            log_message(f"Deleted the corrupt object {object_id} from DVC's cache.")
    run_dvc(root, "commit", "--force", stage)


def _list_object_ids(root: Path, stage: str) -> list[str]:
    """Return the hashes of the stage's outputs, and of the files in its output directories."""
    stages = yaml.safe_load((root / "dvc.lock").read_bytes())["stages"]
    if stage not in stages:
        raise UserError(f"{stage} is not a stage name. Choose one of: {', '.join(stages)}.")
    object_ids = []
    for output in stages[stage].get("outs", ()):
        files = (path for path in (root / output["path"]).rglob("*") if path.is_file())
        object_ids += [output["md5"], *map(_compute_md5, files)]
    return object_ids


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
