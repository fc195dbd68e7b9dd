import os
import shutil
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

from refinecap.datasets.demo.coco_writer import write_scenes
from tests.pipeline.projects import SCENE_COUNT, TINY_PARAMS, Project, copy_checkout

PIP_INSTALL = (
    *(sys.executable, "-m", "pip", "install"),
    *("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target"),
)


@pytest.fixture(scope="session")
def installation_root(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A directory that is built once and shared by all pytest-xdist workers.

    It contains `installed` (from a wheel of `source`), the dataset `scenes`, a completed `project`
    created by `refinecap init`, and the `traces` of that project's stages.
    """
    base_directory = tmp_path_factory.getbasetemp()
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    directory = (base_directory.parent if is_worker else base_directory) / "installation"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "ready").exists():
            shutil.rmtree(directory, ignore_errors=True)
            _build_installation(directory)
            (directory / "ready").touch()
    return directory


@pytest.fixture(scope="session")
def completed_project(installation_root: Path) -> Project:
    """The project after `dvc repro`. It is shared between tests, so modify only a copy."""
    return _get_project(installation_root)


def _get_project(installation_root: Path) -> Project:
    # As the user site directory, `installed` also has its .pth file executed.
    environment = {
        "PYTHONPATH": str(installation_root / "installed"),
        "PYTHONUSERBASE": str(installation_root / "user"),
        "PYTHONNOUSERSITE": "",
    }
    return Project(installation_root / "project", environment)


def _build_installation(installation_root: Path) -> None:
    source, project = copy_checkout(installation_root / "source"), _get_project(installation_root)
    source.run_command(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target=wheel",
        "--directory",
        installation_root,
    )
    source.run_command(
        *PIP_INSTALL, installation_root / "installed", *installation_root.glob("*.whl")
    )
    user_base = {"userbase": str(installation_root / "user")}
    user_site = Path(
        sysconfig.get_path("purelib", sysconfig.get_preferred_scheme("user"), user_base)
    )
    user_site.parent.mkdir(parents=True)
    user_site.symlink_to(installation_root / "installed")
    write_scenes(installation_root / "scenes", 0, SCENE_COUNT)
    refinecap = installation_root / "installed" / "bin" / "refinecap"
    replace(project, root=installation_root).run_command(
        refinecap, "init", "project", "--data", "scenes"
    )
    project.set_params(TINY_PARAMS)
    (installation_root / "traces").mkdir()
    path = os.pathsep.join(
        [str(installation_root / "installed"), str(Path(__file__).with_name("tracing"))]
    )
    traced_project = replace(
        project,
        environment_overrides={
            "PYTHONPATH": path,
            "STAGE_TRACE_DIRECTORY": str(installation_root / "traces"),
        },
    )
    traced_project.run_command("dvc", "repro")
    project.commit_all_changes()
