"""The files that `refinecap init` copies, and a project's record of their original contents.

Every stage imports this module, so it uses only the standard library.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from refinecap.errors import UserError
from refinecap.project.library import PACKAGE_DIRECTORY, SYMLINK_NAME, references_library

TEMPLATE_PATHS = (
    "dvc.yaml",
    "params.yaml",
    "presets",
    "extensions",
    "stages",
    ".dvc/.gitignore",
    ".dvc/config",
    ".dvc/plots",
    ".dvcignore",
    ".gitattributes",
    ".gitignore",
)
"""Must match the wheel's `force-include` table in pyproject.toml."""

RECORD_NAME = ".refinecap-template.json"
"""The tracked file that holds the merge base for the project's next upgrade."""

_WHEEL_TEMPLATE_ROOT = PACKAGE_DIRECTORY / "project" / "template"
TEMPLATE_ROOT = _WHEEL_TEMPLATE_ROOT if _WHEEL_TEMPLATE_ROOT.is_dir() else PACKAGE_DIRECTORY.parent
FIRST_RELEASE_RECORD = Path(__file__).with_name("first_release_template.json")
"""The merge base of projects from the first release, which wrote no record. Never regenerate it."""

_IGNORED_PATTERNS = ("__pycache__/*", ".DS_Store", "*.swp", "*~")
_RECORD_HEADER = {"format": "refinecap-template", "version": 1}


def read_template() -> dict[str, str]:
    """Return the contents of a new project's files, by relative path."""
    template = {}
    for name in TEMPLATE_PATHS:
        for file in (TEMPLATE_ROOT / name, *sorted((TEMPLATE_ROOT / name).rglob("*"))):
            if file.is_file() and not any(map(file.match, _IGNORED_PATTERNS)):
                template[file.relative_to(TEMPLATE_ROOT).as_posix()] = file.read_text("utf-8")
    template["dvc.yaml"] = template["dvc.yaml"].replace("- refinecap/", f"- {SYMLINK_NAME}/")
    return template


def format_record(template: Mapping[str, str]) -> str:
    return json.dumps({**_RECORD_HEADER, "files": template}, indent=1, sort_keys=True) + "\n"


def read_record(project_root: Path) -> dict[str, str]:
    """Return the template that the project was created from, or last upgraded to."""
    path = project_root / RECORD_NAME
    try:
        record = json.loads((path if path.exists() else FIRST_RELEASE_RECORD).read_bytes())
        if record["version"] > _RECORD_HEADER["version"]:
            raise UserError(f"{path} is from a newer release. Upgrade RefineCap.")
        return dict(record["files"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Run `git restore .refinecap-template.json`."
        ) from error


def exit_if_project_is_outdated() -> None:
    """Exit if the working directory's dvc.yaml or stages/ were written for another release."""
    if not references_library(Path()):
        return
    try:
        record = read_record(Path())
    except UserError as error:
        sys.exit(f"Error: {error}")
    if any(
        record.get(name) != text
        for name, text in read_template().items()
        if name == "dvc.yaml" or name.startswith("stages/")
    ):
        sys.exit(
            "Error: This project's dvc.yaml and stages/ are from another RefineCap release. "
            "Run `refinecap upgrade`, which keeps your parameters and edits."
        )
