"""Resolve the external inputs of extraction: weights, detectron2 configs and feature files."""

import re
from pathlib import Path
from typing import Any

import yaml

from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.params import ExtractParams, load_yaml

DEMO_WEIGHTS = "demo"
VISUAL_GENOME_CONFIG = "visual-genome"
DEMO_INPUT_ERROR = (
    "the demo detector (extract.weights: demo) supports only the demo's generated scenes. For "
    "other images, train with presets/photos.yaml: copy it over params.yaml and set data.root."
)
FEATURE_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy", ".tsv")

_ZOO_NAME_PATTERN = re.compile(
    r"(COCO-\w+|PascalVOC-Detection|Detectron1-Comparisons)/\w+(\.yaml)?"
)
_HUB_REFERENCE_PATTERN = re.compile(
    r"(?:hf://|(?:https://)?huggingface\.co/)(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:/(?:resolve|blob)/(?P<revision>[^/]+))?(?:/(?P<file>[^?]+))?/?(?:\?.*)?"
)
_TSV_SHARD_PATTERN = re.compile(r"(?P<base_name>.+\.tsv)(?:\.(?P<index>\d+))?", re.IGNORECASE)


def list_external_files(extract: ExtractParams) -> list[Path]:
    if extract.source == "file":
        return list_feature_files(extract.file or "")
    if extract.source == "grid":
        return []
    files = []
    if is_local_weights(extract.weights):
        files.append(resolve_local_file("extract.weights", extract.weights))
    config = extract.config
    if config not in (None, VISUAL_GENOME_CONFIG) and not parse_zoo_name(config or ""):
        files += read_config_chain(resolve_local_file("extract.config", config or ""))
    return files


def parse_zoo_name(name: str) -> str | None:
    """Return the model zoo's config path for `name`, or None. A local file takes precedence."""
    if _ZOO_NAME_PATTERN.fullmatch(name) and not resolve_project_path(name).exists():
        return name.removesuffix(".yaml") + ".yaml"
    return None


def parse_hub_reference(name: str) -> dict[str, str | None] | None:
    """Return the `repository`, `revision` and `file` of a huggingface.co reference, or None."""
    match = _HUB_REFERENCE_PATTERN.fullmatch(name)
    return match.groupdict() if match else None


def is_local_weights(weights: str) -> bool:
    return not (weights == DEMO_WEIGHTS or parse_zoo_name(weights) or parse_hub_reference(weights))


def resolve_local_file(parameter: str, value: str) -> Path:
    path = resolve_project_path(value)
    if not path.is_file():
        raise UserError(
            f"{parameter} is {value}, but there is no file {path}. Add the file or correct the "
            "parameter; docs/regions.md lists the accepted values."
        )
    return path


def read_config_chain(path: Path) -> dict[Path, dict[str, Any]]:
    """Read a detectron2 config, then each `_BASE_` in turn, as plain YAML."""
    configs: dict[Path, dict[str, Any]] = {}
    while path not in configs:
        try:
            config = load_yaml(path)
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"extract.config: cannot read {path} as plain YAML: {error}") from error
        if not isinstance(config, dict):
            raise UserError(f"extract.config: {path} is not a detectron2 config in YAML.")
        configs[path] = config
        if not config.get("_BASE_"):
            return configs
        path = (path.parent / Path(str(config["_BASE_"])).expanduser()).resolve()
    raise UserError(f"extract.config: {path} inherits from itself via _BASE_. Remove the cycle.")


def list_feature_files(name: str) -> list[Path]:
    """Expand `extract.file` to one file, a TSV's numbered shards, or a directory's files."""
    path = resolve_project_path(name)
    if path.is_dir():
        box_directory = path.with_name(path.name.removesuffix("_att") + "_box")
        directories = [path, box_directory] if path.name.endswith("_att") else [path]
        files = [
            parent / file_name
            for directory in directories
            for parent, file_names in _scan_directory(directory)
            for file_name in file_names
            if file_name.lower().endswith(FEATURE_SUFFIXES)
            or _TSV_SHARD_PATTERN.fullmatch(file_name)
        ]
    else:
        shard = _TSV_SHARD_PATTERN.fullmatch(path.name)
        files = [path] if path.is_file() else []
        if shard and path.parent.is_dir() and (shard["index"] or not files):
            matches = (_TSV_SHARD_PATTERN.fullmatch(file.name) for file in path.parent.iterdir())
            files = [
                path.with_name(match.string)
                for match in matches
                if match and match["index"] and match["base_name"] == shard["base_name"]
            ]
    if not files:
        raise UserError(
            f"extract.file is {name}, but there are no feature files at {path}. Specify a TSV "
            "file, an HDF5 file, or a directory of TSV or .npz files; extract an archive first."
        )
    return sorted(files)


def _scan_directory(root: Path) -> list[tuple[Path, list[str]]]:
    """List the file names in `root` and its direct subdirectories, following symlinks.

    Skips dotfiles, and subdirectories whose names start with `.` or `_`.
    """
    directories = [root, *(child for child in root.glob("*/") if child.name[0] not in "._")]
    return [
        (directory, [file.name for file in directory.glob("*") if not file.name.startswith(".")])
        for directory in directories
    ]
