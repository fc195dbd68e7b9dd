"""Add missing keys to params.yaml by inserting text, which preserves its comments and layout."""

import math
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import BaseModel

from refinecap.errors import UserError


def add_missing_keys(content: bytes, defaults: BaseModel) -> bytes:
    """Return `content` with each field of `defaults` that it lacks, at the end of its section."""
    try:
        text = content.decode()
        newline = "\r\n" if "\r\n" in text else "\n"
        terminated_text = text if text.endswith("\n") else text + newline
        root, values = yaml.compose(terminated_text), yaml.safe_load(text)
    except (UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f"params.yaml is not valid UTF-8 YAML: {error}") from error
    insertions = list(_list_insertions(terminated_text, root, values, defaults, "the file"))
    if not insertions:
        return content
    insertions.sort(key=lambda item: item[0])  # stable, so a section's keys precede new sections
    for offset, insertion in reversed(insertions):
        insertion = insertion.replace("\n", newline)
        terminated_text = terminated_text[:offset] + insertion + terminated_text[offset:]
    return terminated_text.encode()


def _list_insertions(
    text: str, node: yaml.Node | None, values: Any, defaults: BaseModel, section_name: str
) -> Iterator[tuple[int, str]]:
    """Yield (offset, text) pairs. A dict-valued parameter is one value, and is not completed."""
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"params.yaml: {section_name} should be a mapping of keys to values.")
    for key_node, value_node in node.value:
        section = vars(defaults).get(key_node.value)
        if isinstance(section, BaseModel):
            name = key_node.value
            yield from _list_insertions(text, value_node, values[name], section, name)
    for name, value in defaults.model_dump(mode="json").items():
        if name in values:
            continue
        if node.flow_style:
            yield text.index("{", node.start_mark.index) + 1, f"{_format_item(name, value)}, "
            continue
        lines = [_format_item(name, value)]
        if isinstance(getattr(defaults, name), BaseModel):
            lines = [f"{name}:", *(f"  {_format_item(*item)}" for item in value.items())]
        indent = " " * node.value[0][0].start_mark.column
        offset = text.index("\n", _find_end_offset(node) - 1) + 1
        yield offset, "".join(f"{indent}{line}\n" for line in lines)


def _find_end_offset(node: yaml.Node) -> int:
    """Return the end of the last value. A block's own end mark is after the comments below it."""
    if not isinstance(node, yaml.CollectionNode) or node.flow_style:
        return node.end_mark.index
    is_mapping = isinstance(node, yaml.MappingNode)
    children = [child for pair in node.value for child in pair] if is_mapping else node.value
    return max(map(_find_end_offset, children))


def _format_item(name: str, value: Any) -> str:
    mapping = yaml.safe_dump(
        {name: value}, default_flow_style=True, sort_keys=False, width=math.inf
    )
    return mapping.strip()[1:-1]
