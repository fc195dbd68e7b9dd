"""Validate KEY=VALUE overrides, and translate them to the Hydra grammar of DVC's `--set-param`."""

import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from refinecap.errors import UserError
from refinecap.params import Params, load_params


def apply_overrides(base_params: Params, overrides: Mapping[str, str]) -> Params:
    """Return validated parameters, so that an invalid override fails before anything is queued."""
    content = base_params.model_dump(mode="json")
    for key, text in overrides.items():
        *parent_names, name = key.split(".")
        parent = content
        for parent_name in parent_names:
            parent = parent.setdefault(parent_name, {})
            if not isinstance(parent, dict):
                raise UserError(f"--set {key}: {parent_name} is a single value and has no keys.")
        parent[name] = _parse_value(key, text)
    with tempfile.TemporaryDirectory(prefix="refinecap-") as directory:
        path = Path(directory) / "params.yaml"
        path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
        try:
            return load_params(path)
        except UserError as error:
            raise UserError(str(error).replace(str(path), "--set")) from error


def format_dvc_overrides(params: Params, keys: Iterable[str]) -> list[str]:
    """Return the `--set-param` arguments that give each of `keys` its value in `params`."""
    content = params.model_dump(mode="json")
    overrides = []
    # A key within a mapping, such as scst.rewards.BLEU-4, sets the whole mapping.
    for key in dict.fromkeys(".".join(key.split(".")[:2]) for key in keys):
        value = reduce(getitem, key.split("."), content)
        if isinstance(value, dict):
            overrides.append(f"++{key}=null")  # otherwise Hydra merges it with the old mapping
        overrides.append(f"++{key}={_format_hydra_value(value)}")  # `++` adds a missing key
    return overrides


def _parse_value(key: str, text: str) -> Any:
    """Parse `text` as YAML, but take an unquoted value of a string parameter literally."""
    is_quoted = re.fullmatch(r"""(["']).*\1""", text)
    if _is_string_parameter(key) and not is_quoted and text not in ("", "null"):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"--set {key}: {text!r} is not a YAML value.") from error


def _is_string_parameter(key: str) -> bool:
    annotation: Any = Params
    for name in key.split("."):
        field = getattr(annotation, "model_fields", {}).get(name)
        annotation = field and field.annotation
    return annotation in (str, str | None)


def _format_hydra_value(value: Any) -> str:
    if isinstance(value, dict):
        items = (f"{key}:{_format_hydra_value(item)}" for key, item in value.items())
        return f"{{{','.join(items)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_format_hydra_value, value))}]"
    if isinstance(value, str):
        # Backslashes are escapes only before an interpolation, a quote or the end of the string.
        escaped = re.sub(r"(\\*)(\$\{|')", r"\1\1\\\2", value)
        return "'" + re.sub(r"(\\+)\Z", r"\1\1", escaped) + "'"
    return json.dumps(value)
