"""A project's own encoders, decoders, heads and rewards: the files in its `extensions/`."""

import ast
import importlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from refinecap.digests import hash_file, hash_json
from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.params import BUILT_IN_MODULES, BUILT_IN_REWARDS, Params

_PACKAGE = "extensions"


@dataclass(frozen=True)
class Extension:
    key: str
    """The parameter that names it, for error messages."""
    path: Path

    @classmethod
    def find(cls, key: str, name: str, project_directory: Path | None = None) -> Extension:
        """Look in `project_directory`, by default the running stage's workspace."""
        root = (project_directory or Path()).expanduser().resolve()
        path = root / _PACKAGE / f"{name}.py"
        if not path.is_file() and root == Path.cwd().resolve():
            # DVC's temporary workspace lacks the files that git does not track yet.
            path = resolve_project_path(path.relative_to(root))
        if not path.is_file():
            available = sorted(file.stem for file in path.parent.glob("[!_]*.py"))
            built_in = BUILT_IN_MODULES.get(key.removeprefix("model."), BUILT_IN_REWARDS)
            choices = ", ".join([*built_in, *available])
            raise UserError(
                f"{key} names {name!r}, which is not built in, and {path} does not exist. "
                f"Create that file, or correct the name. Choices: {choices}."
            )
        return cls(key, path)

    def list_sources(self) -> list[Path]:
        """Return this file and the files of `extensions/` that it imports, transitively."""
        sources = [self.path]
        for source in sources:
            for module_name in _list_imports(source, self.path.parent):
                base = self.path.parent.parent.joinpath(*module_name.split("."))
                packages = (x for x in (base, *base.parents) if self.path.parent in x.parents)
                for path in (base.with_suffix(".py"), *(x / "__init__.py" for x in packages)):
                    if path.is_file() and path not in sources:
                        sources.append(path)
        return sources

    def compute_digest(self) -> str:
        return hash_json(sorted(map(hash_file, self.list_sources())))

    def load_attribute(self, attribute: str) -> Any:
        """Import the file as it is on disk now, and return its class or function `attribute`."""
        package = sys.modules.get(_PACKAGE)
        digests = getattr(package, "source_digests", {})
        current_digests = {path: hash_file(path) for path in self.list_sources()}
        if getattr(package, "__path__", None) != [str(self.path.parent)] or any(
            digests.get(path, digest) != digest for path, digest in current_digests.items()
        ):
            for name in [name for name in sys.modules if name.split(".")[0] == _PACKAGE]:
                del sys.modules[name]
            package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
            package.__path__, digests = [str(self.path.parent)], {}
        vars(package)["source_digests"] = digests | current_digests
        importlib.invalidate_caches()
        # A .pyc is validated by size and whole seconds, so it can outlive a quick edit.
        previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            module = importlib.import_module(f"{_PACKAGE}.{self.path.stem}")
        finally:
            sys.dont_write_bytecode = previous_setting
        if not callable(getattr(module, attribute, None)):
            raise UserError(f"{self.path} must define `{attribute}` to be used as {self.key}.")
        return getattr(module, attribute)


def list_extension_files(params: Params, stage: Literal["xe", "scst"]) -> list[Path]:
    """Return the sources that `stage` adds. The model file carries xe's digests to later stages."""
    if stage == "xe":
        names = [(f"model.{role}", name) for role, name in params.model.extension_names.items()]
    else:
        names = [("scst.rewards", name) for name in params.scst.extension_names]
    return [path for key, name in names for path in Extension.find(key, name).list_sources()]


def _list_imports(source: Path, directory: Path) -> Iterable[str]:
    """Yield the dotted names under `extensions` that `source` may import."""
    try:
        tree = ast.parse(source.read_bytes(), str(source))
    except SyntaxError as error:
        raise UserError(f"{source}, line {error.lineno}: {error.msg}. Correct it.") from error
    package = source.parent.relative_to(directory.parent).parts
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            module_name = ".".join(filter(None, (*parents, node.module)))
            names = [module_name, *(f"{module_name}.{alias.name}" for alias in node.names)]
        else:
            continue
        yield from (name for name in names if name.startswith(f"{_PACKAGE}."))
