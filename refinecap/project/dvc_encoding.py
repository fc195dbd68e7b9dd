"""Make DVC write an experiment's configuration files as UTF-8.

For `--temp` and the queue, DVC 3.68 writes the cache's absolute path and a copy of .git/config with
ConfigObj, which encodes as ASCII by default. That fails for a non-ASCII project path or user name.
DVC has no setting or plugin hook for this, so scripts/refinecap_dvc.pth calls `install_import_hook`
when the interpreter starts a `dvc exp` command or a queue worker.
"""

import sys
from functools import partialmethod


class _DvcImportHook:
    """A finder that only changes the default encoding of ConfigObj when DVC is imported."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "dvc":
            from configobj import ConfigObj

            ConfigObj.__init__ = partialmethod(ConfigObj.__init__, default_encoding="utf-8")


def install_import_hook() -> None:
    """Defer the change: while a .pth file runs, configobj's directory may not be on `sys.path`."""
    sys.meta_path.insert(0, _DvcImportHook())
