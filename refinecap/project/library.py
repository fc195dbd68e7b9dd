"""The symlink through which a project's dvc.yaml depends on the installed library."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
SYMLINK_NAME = ".refinecap"


def references_library(project_root: Path) -> bool:
    """Return True for a project from `refinecap init`, and False for a checkout."""
    dvc_yaml = project_root / "dvc.yaml"
    return dvc_yaml.is_file() and f"{SYMLINK_NAME}/".encode() in dvc_yaml.read_bytes()


def link_library(project_root: Path) -> None:
    """Point the symlink at the imported package, if the project's dvc.yaml references the symlink.

    Unlike an absolute path, a symlink keeps dvc.yaml and dvc.lock identical across machines and
    can be updated when the environment changes.
    """
    symlink = project_root / SYMLINK_NAME
    if references_library(project_root) and symlink.resolve() != PACKAGE_DIRECTORY:
        symlink.unlink(missing_ok=True)
        symlink.symlink_to(PACKAGE_DIRECTORY, target_is_directory=True)
