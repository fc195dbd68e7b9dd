"""Render a template and a gallery to one HTML file that makes no network requests."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from refinecap.files import write_text
from refinecap.report.gallery import Gallery
from refinecap.report.images import encode_thumbnails

MAX_PAGE_BYTES = 14_500_000
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def write_page(
    path: Path, template_name: str, gallery: Gallery, workers: int = 2, **context: Any
) -> None:
    cards = gallery.build_cards()
    cards_json = _to_html_safe_json(cards)
    images = gallery.images
    image_paths = [images[index].path for index in gallery.displayed_indices] if images else []
    thumbnails = encode_thumbnails(image_paths, MAX_PAGE_BYTES - len(cards_json.encode()), workers)
    outputs = [output for card in cards for output in card["outputs"]]
    script = (_TEMPLATE_DIRECTORY / "gallery.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_number=_format_number, format_delta=_format_delta)
    html = environment.get_template(template_name).render(
        system_names=[system.name for system in gallery.systems],
        image_count=len(gallery.ids),
        card_count=len(cards),
        card_keys={key for record in (*cards, *outputs) for key in record},
        cards_json=cards_json,
        thumbnails_json=_to_html_safe_json(thumbnails),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **context,
    )
    write_text(path, html)


def _to_html_safe_json(value: Any) -> Markup:
    return htmlsafe_json_dumps(value, ensure_ascii=False, separators=(",", ":"))


def _format_number(value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def _format_delta(value: float) -> str:
    return f"{value:+z.3f}".replace("-", "\N{MINUS SIGN}")
