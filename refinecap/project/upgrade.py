"""Bring a project's copies of the template files up to date, with a three-way merge."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from refinecap.console import log_message
from refinecap.errors import UserError
from refinecap.files import replace_atomically
from refinecap.params import Params
from refinecap.project.library import link_library, references_library
from refinecap.project.params_upgrade import add_missing_keys
from refinecap.project.template_files import RECORD_NAME, format_record, read_record, read_template

_CONFLICT_LABELS = ("project", "previous release", "new release")
_CONFLICT_MARKER = re.compile(rb"^<{7} project\r?$", re.MULTILINE)
# Both sides append lines to these lists, which is no conflict.
_UNION_MERGED_NAMES = (".gitignore", ".dvcignore", ".gitattributes")


def upgrade_project(root: Path) -> bool:
    """Return True if a file changed. Raises UserError, after writing, if conflicts remain."""
    if not references_library(root):
        raise UserError(
            f"{root} is not a project from the init command: its dvc.yaml does not depend on "
            ".refinecap/. A RefineCap checkout is upgraded with git."
        )
    base, template = read_record(root), read_template()
    names = sorted(base.keys() | template.keys())
    current = {name: (root / name).read_bytes() for name in names if (root / name).is_file()}
    _require_no_conflicts(current)

    # Merge everything before the first write, so that an error leaves the project unchanged.
    merged = {
        name: _merge_file(name, current.get(name), base.get(name, "").encode(), text.encode())
        for name, text in template.items()
    }
    changed_names = [name for name in merged if merged[name] != current.get(name)]
    for name in changed_names:
        _write_file(root / name, merged[name])
        log_message(f"{'Updated' if name in current else 'Added'} {name}")
    for name in sorted(current.keys() - template.keys()):
        if current[name] == base[name].encode():
            (root / name).unlink()
            log_message(f"Deleted {name}, which this release does not use")
        else:
            log_message(f"Kept {name}, which has your edits; this release does not use it")
    # Written last, so that an interrupted upgrade is repeated with the same base.
    _write_file(root / RECORD_NAME, format_record(template).encode())
    link_library(root)
    # `dvc exp run --temp` and the queue see only tracked files.
    _run_git(root, "add", "--force", RECORD_NAME, *(merged.keys() - current.keys()))
    _require_no_conflicts(merged)
    return bool(changed_names) or base != template


def _merge_file(name: str, current: bytes | None, base: bytes, new: bytes) -> bytes:
    if current is None:
        return new
    if name == "params.yaml":  # the values are the user's, even where they equal the template's
        return add_missing_keys(current, Params())
    if current in (base, new):
        return new
    if base == new:
        return current
    with tempfile.TemporaryDirectory(prefix="refinecap-") as directory:
        for label, content in zip(_CONFLICT_LABELS, (current, base, new), strict=True):
            Path(directory, label).write_bytes(content)
        style = "--union" if Path(name).name in _UNION_MERGED_NAMES else "--diff3"
        # The exit status is the number of conflicts, up to 127.
        return _run_git(
            Path(directory), "merge-file", "--stdout", style, *_CONFLICT_LABELS, max_status=127
        )


def _write_file(path: Path, content: bytes) -> None:
    path = path.resolve()  # keeps a symlink, such as params.yaml -> presets/coco.yaml
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
        if path.exists():
            shutil.copymode(path, temporary_path)


def _require_no_conflicts(contents: dict[str, bytes]) -> None:
    locations = [
        f"\n  {name}:{content.count(b'\n', 0, match.start()) + 1}"
        for name, content in contents.items()
        for match in _CONFLICT_MARKER.finditer(content)
    ]
    if locations:
        raise UserError(
            f"Your edits conflict with this release's changes at:{''.join(locations)}\n"
            "Each conflict shows your lines, the previous release's and the new release's. Apply "
            "your edit to the new lines, delete the rest and the markers, and run `dvc repro`."
        )


def _run_git(directory: Path, *arguments: str, max_status: int = 0) -> bytes:
    result = subprocess.run(["git", *arguments], cwd=directory, capture_output=True)
    if not 0 <= result.returncode <= max_status:
        message = result.stderr.decode(errors="replace").strip()
        raise UserError(f"git {arguments[0]} failed: {message}")
    return result.stdout
