"""Test projects with a tiny configuration, and helpers that run commands in them."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from refinecap.digests import hash_file
from refinecap.project.template_files import FIRST_RELEASE_RECORD, TEMPLATE_PATHS

CHECKOUT = Path(__file__).resolve().parents[2]
STAGES: dict[str, Any] = yaml.safe_load((CHECKOUT / "dvc.yaml").read_bytes())["stages"]

SCENE_COUNT = 40
TINY_PARAMS = {
    "extract.source": "grid",
    "extract.backbone": "resnet18.a1_in1k",
    "extract.image_size": 64,
    "extract.regions": 5,
    "text.min_count": 1,
    "text.concepts": 20,
    "model.head": "evidence",
    "model.width": 32,
    "model.heads": 2,
    "model.feedforward": 64,
    "xe.tag_epochs": 1,
    "xe.epochs": 4,
    "xe.batch": 8,
    "xe.lr": 0.01,
    "xe.warmup": 2,
    "scst.epochs": 3,
    "scst.batch": 8,
    "validation.beam": 2,
    "validation.min_steps": 1,
    "decode.beam": 2,
    "score.meteor": False,
    "runtime.device": "cpu",
}


def flatten_params(content: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested parameters into a dict with dotted keys."""
    params = {}
    for name, value in content.items():
        is_section = isinstance(value, dict)
        params |= {f"{name}.{k}": v for k, v in value.items()} if is_section else {name: value}
    return params


def contains_prefix(entries: list[str], name: str, separator: str) -> bool:
    """Return True if `entries` contains `name`, or its parent section or directory."""
    return any(f"{name}{separator}".startswith(f"{entry}{separator}") for entry in entries)


@dataclass(frozen=True)
class Project:
    root: Path
    environment_overrides: Mapping[str, str]

    @property
    def environment(self) -> dict[str, str]:
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        # DVC's default site cache, in /var/tmp, is never cleaned up.
        site_cache = self.root.with_name(f"{self.root.name}-dvc-state")
        return {
            **os.environ,
            "PATH": path,
            "DVC_SITE_CACHE_DIR": str(site_cache),
            **self.environment_overrides,
        }

    def run_command(
        self, *command: str | Path, expect_failure: bool = False
    ) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            command,
            cwd=self.root,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert bool(result.returncode) == expect_failure, (
            f"{command}\n{result.stdout}\n{result.stderr}"
        )
        return result

    def run_stages(self, *dvc_arguments: str) -> list[str]:
        """Run a DVC command, and return the names of the stages that it executed."""
        lines = self.run_command("dvc", *dvc_arguments).stdout.splitlines()
        return [line.split("'")[1] for line in lines if line.startswith("Running stage")]

    def set_params(self, overrides: Mapping[str, Any]) -> None:
        path = self.root / "params.yaml"
        content = yaml.safe_load(path.read_bytes())
        for key, value in overrides.items():
            section, _, name = key.rpartition(".")
            (content[section] if section else content)[name] = value
        path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")

    def commit_all_changes(self) -> None:
        self.run_command("git", "add", "--all")
        author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        self.run_command("git", *author, "commit", "--no-gpg-sign", "--message", "Baseline")

    def copy_workspace(self, root: Path) -> Self:
        """Copy the project, including its outputs and DVC's cache."""
        shutil.copytree(self.root, root, symlinks=True)
        return replace(self, root=root)

    def clone_repository(self, root: Path) -> Self:
        self.run_command("git", "clone", self.root, root)
        return replace(self, root=root)

    def hash_outputs(self) -> dict[str, str]:
        files = [*self.root.glob("data/**/*"), *self.root.glob("metrics/*")]
        return {str(f.relative_to(self.root)): hash_file(f) for f in files if f.is_file()}


def copy_checkout(root: Path, overrides: Mapping[str, Any] | None = None) -> Project:
    """Create a git repository from the working tree's library and pipeline, without outputs."""
    for name in (*TEMPLATE_PATHS, "refinecap", "scripts", "pyproject.toml", "README.md"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if (CHECKOUT / name).is_dir():
            shutil.copytree(
                CHECKOUT / name, root / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copyfile(CHECKOUT / name, root / name)
    project = Project(root, {})
    if overrides:
        project.set_params(overrides)
    project.run_command("git", "init")
    project.commit_all_changes()
    return project


def create_first_release_project(project: Project) -> Project:
    """Write and commit the files that the first release's `refinecap init` wrote."""
    for name, text in json.loads(FIRST_RELEASE_RECORD.read_bytes())["files"].items():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        (project.root / name).write_text(text, encoding="utf-8")
    project.run_command("git", "init")
    project.commit_all_changes()
    return project
