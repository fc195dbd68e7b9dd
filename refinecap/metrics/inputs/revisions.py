"""Read pipeline outputs at a git revision or a DVC experiment."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from refinecap.errors import UserError

WORKSPACE = "workspace"


def find_project_root() -> Path | None:
    cwd = Path.cwd()
    return next((path for path in (cwd, *cwd.parents) if (path / ".dvc").is_dir()), None)


class Revision:
    """A commit, branch, tag or experiment of the enclosing DVC project, or its workspace."""

    def __init__(self, name: str) -> None:
        root = find_project_root()
        if root is None:
            raise UserError(
                f"{name} is not a file, and cannot be a revision or an experiment because "
                f"{Path.cwd()} is not in a DVC project."
            )
        self.name, self.root = name, root
        self._filesystem: Any = None if name == WORKSPACE else self._open_filesystem()

    def _open_filesystem(self) -> Any:
        from dvc.api import DVCFileSystem
        from dvc.exceptions import DvcException
        from dvc.scm import RevError

        try:
            filesystem = DVCFileSystem(str(self.root), rev=self.name)
            filesystem.repo  # noqa: B018  # lazy property: resolve the revision now
        except RevError as error:
            raise UserError(
                f"{self.name} is not a file, git revision or DVC experiment ({error}). "
                "`dvc exp list -A` lists the experiments."
            ) from error
        except DvcException as error:
            raise UserError(f"DVC cannot open {self.name}: {error}") from error
        return filesystem

    def load[Content](self, path: str, reader: Callable[[Path], Content]) -> Content:
        """Call `reader` on this revision's version of `path`, relative to the project root."""
        if self._filesystem is None:
            if not (self.root / path).is_file():
                raise UserError(f"{path} not found in the workspace. Run `dvc repro`.")
            return reader(self.root / path)
        data = self._read_bytes(path)
        with tempfile.TemporaryDirectory(prefix="refinecap-") as temporary_directory:
            temporary_path = Path(temporary_directory) / Path(path).name
            temporary_path.write_bytes(data)
            try:
                return reader(temporary_path)
            except UserError as error:
                message = str(error).replace(str(temporary_path), f"{path} at {self.name}")
                raise UserError(message) from error

    def _read_bytes(self, path: str) -> bytes:
        from dvc.exceptions import DvcException

        try:
            if not self._filesystem.exists(path):
                raise UserError(
                    f"{path} is not tracked at {self.name}. Run `dvc repro` to completion and "
                    f"commit dvc.lock, or pass an experiment or `{WORKSPACE}`."
                )
            return bytes(self._filesystem.cat_file(path))
        except (DvcException, OSError, KeyError) as error:
            raise UserError(
                f"{path} at {self.name} is not in the local DVC cache. Fetch it from a remote "
                "with `dvc pull`, or run `dvc repro` at that revision and commit dvc.lock."
            ) from error
