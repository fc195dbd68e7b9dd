"""Metric names and --metrics parsing. The CLI imports this at startup, so avoid slow imports."""

import re
from typing import Literal, get_args

from refinecap.errors import UserError

METRICS = ("BLEU", "METEOR", "ROUGE-L", "CIDEr-D", "SPICE")
DEFAULT_METRICS = METRICS[:-1]
NATIVE_METRICS = ("BLEU", "ROUGE-L", "CIDEr-D")
"""Metrics that do not require Java."""
BLEU_ORDERS = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4")
METRICS_HELP = (
    f"A subset of {','.join(METRICS)}. Default: all except SPICE; METEOR only if Java is available."
)

Tokenizer = Literal["ptb", "ptb-normalized", "unicode", "char"]
TOKENIZER_CHOICES = ("auto", *get_args(Tokenizer))
TOKENIZER_HELP = "Default: selected from the references. ptb gives exactly pycocoevalcap's tokens."


def _normalize_metric_name(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


_CANONICAL_NAMES = {_normalize_metric_name(name): name for name in METRICS + BLEU_ORDERS}
_CANONICAL_NAMES |= {"rouge": "ROUGE-L", "cider": "CIDEr-D"}


def parse_metrics(text: str) -> tuple[str, ...]:
    """Parse a list such as "bleu-4, CIDEr" into unique canonical metric names."""
    names = re.findall(r"[^,;\s]+", text)
    unknown_names = [name for name in names if _normalize_metric_name(name) not in _CANONICAL_NAMES]
    if unknown_names or not names:
        raise UserError(
            f"Unknown metric {(unknown_names or [text])[0]!r}. --metrics accepts a subset of "
            f"{','.join(METRICS)}, or a single BLEU order such as BLEU-4."
        )
    return tuple(dict.fromkeys(_CANONICAL_NAMES[_normalize_metric_name(name)] for name in names))


def expand_metric_names(metrics: tuple[str, ...]) -> list[str]:
    """Expand "BLEU" to BLEU-1 to 4, and sort the names in the column order of published tables."""
    requested = {*metrics, *(BLEU_ORDERS if "BLEU" in metrics else ())}
    return [name for name in BLEU_ORDERS + METRICS[1:] if name in requested]
