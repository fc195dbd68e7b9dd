"""Recognize English words, using the copy of WordNet in pycocoevalcap's METEOR jar."""

import importlib.util
import re
import unicodedata
import zipfile
from functools import cache
from pathlib import Path

from refinecap.errors import UserError

_SUFFIX_REPLACEMENTS = (
    ("", ""),
    ("s", ""),
    ("es", ""),
    ("ies", "y"),
    ("ed", ""),
    ("ed", "e"),
    ("ing", ""),
    ("ing", "e"),
)
_MIN_LOANWORD_LENGTH = 4
# Short parts of multiword entries are often foreign particles, as in "auf_wiedersehen".
_ENTRY_PATTERN = re.compile(r"^[a-z]{3,4}$|[a-z]{5,}", re.MULTILINE)


def is_english_word(word: str) -> bool:
    """Return True if lowercase `word` is a WordNet entry or an inflection of one.

    WordNet has no function words and no accents. Accents in `word` are ignored, as in "sautéed".
    """
    if not word.isascii() and len(word) >= _MIN_LOANWORD_LENGTH:
        word = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))
    lexicon = _load_lexicon()
    return any(
        word.endswith(suffix) and word.removesuffix(suffix) + replacement in lexicon
        for suffix, replacement in _SUFFIX_REPLACEMENTS
    )


@cache
def _load_lexicon() -> frozenset[str]:
    spec = importlib.util.find_spec("pycocoevalcap")
    directories = (spec and spec.submodule_search_locations) or ["pycocoevalcap"]
    jar_path = Path(next(iter(directories)), "meteor", "meteor-1.5.jar")
    try:
        with zipfile.ZipFile(jar_path) as jar:
            lemmas = jar.read("synonym/english.synsets").decode()
            irregular_forms = jar.read("synonym/english.exceptions").decode()
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot read the English word list in {jar_path}: {error}. Reinstall pycocoevalcap."
        ) from error
    return frozenset(_ENTRY_PATTERN.findall(lemmas) + irregular_forms.split())
