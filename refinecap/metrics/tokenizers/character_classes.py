"""Classes of non-ASCII characters in the PTB tokenizer of CoreNLP 3.4.1.

The ranges were measured by tokenizing every character of the Basic Multilingual Plane. It supports
no higher code point, and drops unsupported characters: emoji, and the vowel signs of some scripts.
"""

import unicodedata
from functools import cache

# One representative character per class keeps the token patterns small and fast to compile.
LETTER, MARK, DIGIT, SYMBOL, UNKNOWN = "\xe9", "\u0301", "\u0660", "\xa7", "\ufffd"

_MARK_RANGES = """
    2C2-2C5 2D2-2DF 2E5-2EB 2ED 2EF-36F 375 378-379 384-385 3F6 483-487 55A-55F 591-5BD 5BF 5C1-5C2
    5C4-5C5 5C7 615-61A 64B-65E 670 6D6-6E4 6E7-6ED 6FD-6FE 70F 711 730-74C 7A6-7B0 7EB-7F3 900-903
    93C 93E-94E 951-955 962-963 981-983 9BC 9BE-9C4 9C7-9C8 9CB-9CD 9D7 9E2-9E3 A01-A03 A3C A3E-A4F
    A81-A83 ABC ABE-ACF B82 BBE-BC2 BC6-BC8 BCA-BCD C01-C03 C3E-C56 D3E-D44 D46-D48 E31 E34-E3A
    E47-E4E EB1 EB4-EBC EC8-ECD
"""
_SYMBOL_RANGES = """
    80 A1-A9 AC AE-B1 B4 B6-B8 BC-BF D7 F7 37E 387 589 5BE 5C0 5C3 5C6 5F3-5F4 600-603 606-60C 614
    61B 61E-61F 66A 66D 6D4 700-70D 7F6-7F8 964-965 E3F E4F 1FBD 2016-2017 2020-2023 2030-2038 203B
    203E-2042 207C-207E 208C-208E 20A0 20A4 20AC 2100-214F 2153-215E 2190-2BFF 3002 3012 30FB
    FF01-FF0F FF1A-FF20 FF3B-FF40 FF5B-FF65 FFE0-FFE1 FFE5-FFE6
"""
# Letters and digits added to Unicode after the tokenizer's release.
_UNSUPPORTED_RANGES = """
    37F 528-52F 560 588 5EF 860-88F 8A1 8AD-8C9 978 980 9FC AF9 C34 C5A-C5D C80 CDC-CDD D04 D54-D5F
    DE6-DEF E86 E89 E8C E8E-E93 E98 EA0 EA8-EA9 EAC 13F5-13FD 16F1-16F8 170D 171F 1878 191D-191E
    19B0-19C0 19C8-19C9 1B4C 1C80-1CBF 1CF2-1CF3 1CFA 2C2F 2C5F 312E-312F 31BB-31BF 4DB6-4DBF
    9FCD-9FFF A698-A69D A78F A794-A79F A7AB-A7F7 A8FD-A8FE A9E0-A9FE AA7E-AA7F AB30-ABBF
    10000-10FFFF
"""
# Letters in the tokenizer's Unicode version that have since been reclassified.
_LEGACY_LETTER_RANGES = "1885-1886"


def map_to_character_classes(text: str) -> str:
    """Replace each non-ASCII letter, mark, digit and generic symbol by its class representative."""
    return text if text.isascii() else "".join(map(_get_character_class, text))


@cache
def _get_character_class(character: str) -> str:
    if character.isascii():
        return character
    if _is_in_ranges(character, _UNSUPPORTED_RANGES):
        return UNKNOWN
    category = unicodedata.category(character)
    if category.startswith("L") or _is_in_ranges(character, _LEGACY_LETTER_RANGES):
        return LETTER
    if category == "Nd":
        return DIGIT
    if _is_in_ranges(character, _MARK_RANGES):
        return MARK
    return SYMBOL if _is_in_ranges(character, _SYMBOL_RANGES) else character


def _is_in_ranges(character: str, ranges: str) -> bool:
    return any(first <= ord(character) <= last for first, last in _parse_ranges(ranges))


@cache
def _parse_ranges(ranges: str) -> list[tuple[int, int]]:
    range_bounds = (hex_range.split("-") for hex_range in ranges.split())
    return [(int(bounds[0], 16), int(bounds[-1], 16)) for bounds in range_bounds]
