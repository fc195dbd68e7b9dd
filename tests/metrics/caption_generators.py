"""Seeded caption generators: edge cases for the tokenizer, and simple captions for the metrics."""

import random

SIMPLE_WORDS = "a A the The dog man Two red on in with of sign street is It An next to pizza bus"
_ASCII_EDGE_CASES = r"""
    man's dogs' don't can't won't isn't I'm they're we've he'll she'd cannot gonna wanna 'tis 'twas
    o'clock O'Neil d'Artagnan rock'n'roll 'n' 'em '90s '05 90's y'all ma'am l'eau c'mon s'mores ol'
    DON'T MAN'S shouldn't've Dunkin' Hawai'i
    t-shirt black-and-white x-ray 3-year-old anti- pro-am e-mail U.S.-made well--known snake_case
    1 2 12 123 2014 3.5 .5 1,000 10:30 -5 +3 1/2 2-1/2 24/7 12/25/2014 1st 4x4 5pm 50% 3.5-inch
    555-1234 (555) 555-123-4567 555.123.4567 1234567 $5 $3.50 US$ #1 #tag @user No. no. fig. ca.
    Mr. Mrs. Dr. St. st. Ave. Jr. etc. vs. Inc. Co. Jan. Mass. mass. ft. Mt. a.m. p.m U.S. U.S.A
    Ph.D. e.g. i.e. B. x. T.V. Pty. Ltd mfg. and/or w/ w/o b/w a/b/c/d AT&T R&B b&w C++ c# &amp;
    &quot; &lt; &#39; &apos;s caf&eacute; &nbsp; http://example.com/a?b=1&c=2 https://a.org/
    www.example.com www.a.co.uk/b.html example.com Example.org/path me@example.com <me@a.org>
    photo.jpg 12.png <b> </b> <unk> <br/> :) :-( ;) :D =) ^_^ (^_^) -_- <3 -LRB-
"""
_UNICODE_EDGE_CASES = """
    caf\xe9 na\xefve \xc9COLE cafe\u0301 Stra\xdfe soft\xadware \u0130zmir
    \xa35 \u20ac5 5\xa2 \xa5 \u20b9 \xbd 2\xbe m\xb2 30\xb0 \u2122 \U0001f600 \u2764\ufe0f
    man\u2019s don\u2019t o\u2019clock well\u2011known \u0663\u0664 \u03a9\u03a3
    \u72d7\u3002 \u732b\uff0c \u043a\u043e\u0442 \u0915\u0941\u0924\u094d\u0924\u093e
"""
EDGE_CASES = [*_ASCII_EDGE_CASES.split(), *_UNICODE_EDGE_CASES.split(), '<a href="x y">', "2 1/2"]
SYMBOLS = [
    *".,.,.,!?;:'\"`()[]{}-/\\&*+=<>#@$%^_|~",
    *"\u2018\u2019\u201c\u201d\u201e\xab\xbb\u2013\u2014\u2026\xa0\u2009\u200b\t\xbf",
    *["...", "--", "-----", "!!", "?!", "''", "``", ". . .", "|||", "  "],
]
_ALPHABETS = [
    "aAntsdoOlyex'''..--/ 12,",
    "0123456789012 -./()+,:",
    ".:;=()^_-'xDP<>@[ a\\*",
    "<>a =\"'/!b ",
    ["www.", "http://", ".com", "b.", "&gt;", *"/a@.-1 ,'\xe9\xa0{A"],
    ["&apos;", "&QUOT;", "do", "em", *"'\u2019\u2018`ntsNTolA\xe9 \xad-\u0301."],
]


def generate_edge_case_captions(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    vocabularies = [SIMPLE_WORDS.split(), EDGE_CASES, EDGE_CASES, SYMBOLS]

    def generate_fragment() -> str:
        text = rng.choice(rng.choice(vocabularies))
        text = rng.choice([str, str, str, str, str.upper, str.lower, str.title])(text)
        return text + rng.choice(
            [" ", " ", " ", "", rng.choice(SYMBOLS), rng.choice(SYMBOLS) + " "]
        )

    return [
        "".join(generate_fragment() for _ in range(rng.randint(1, 8))).strip(" ")
        for _ in range(count)
    ]


def generate_fuzz_strings(count: int, seed: int) -> list[str]:
    """Generate random strings over small alphabets, on which several tokenizer rules overlap."""
    rng = random.Random(seed)
    return [
        "".join(rng.choices(rng.choice(_ALPHABETS), k=rng.randint(2, 14))) for _ in range(count)
    ]


def generate_simple_caption(rng: random.Random, min_length: int = 4, max_length: int = 12) -> str:
    return " ".join(rng.choices(SIMPLE_WORDS.split(), k=rng.randint(min_length, max_length)))
