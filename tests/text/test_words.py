import json
import random
import subprocess
import sys
import unicodedata

import pytest

from refinecap.errors import UserError
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.tokenizers.ptb import tokenize
from refinecap.text.tagging import require_pipeline, split_words
from refinecap.text.vocabulary import SPECIAL_TOKENS, Vocabulary

ENGLISH_PIPELINE = "en_core_web_sm"


def round_trip_captions(captions, pipeline=ENGLISH_PIPELINE):
    """Tokenize each caption, encode it as token ids, and decode it back to text."""
    tokenized = split_words(captions, pipeline)
    vocabulary = Vocabulary(
        SPECIAL_TOKENS + tuple({word for words in tokenized for word in words}), ()
    )
    return [
        vocabulary.decode(vocabulary.token_to_id[word] for word in words) for words in tokenized
    ]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A man's T-shirt.", "a man 's t-shirt"),
        ("A man 's dogs do n't run .", "a man 's dogs do n't run"),
        ("A man\u2019s dogs DON\u2019T run", "a man 's dogs do n't run"),
        ("The dogs' bowls (3.5 cm) -- 'full'...", "the dogs bowls 3.5 cm full"),
        (
            "Black/white & red,blue at 10:30 on Fifth Ave.",
            "black/white & red blue at 10:30 on fifth ave.",
        ),
        ("a\ndog\r\nruns\u2028very  far\t\u00a0off \u200b", "a dog runs very far off"),
        ("Cafe\u0301 CRÈME", "café crème"),
        ("<start> a dog <end>", "a dog"),
        (".", ""),
    ],
)
def test_split_words_lowercases_and_strips_punctuation(caption, expected):
    assert split_words([caption], ENGLISH_PIPELINE) == [expected.split()]


@pytest.mark.parametrize(
    ("pipeline", "caption"),
    [
        (ENGLISH_PIPELINE, "a man's t-shirt"),
        (ENGLISH_PIPELINE, "they don't weigh 3.5 kg"),
        (ENGLISH_PIPELINE, "a slip 'n' slide at 5 o'clock for $5"),
        ("blank:de", "ein großes mädchen läuft"),
        ("blank:fr", "l'homme qu'il a vu à noël"),
        ("blank:ru", "собака бежит"),
        ("blank:hi", "कुत्ता दौड़ रहा है"),
    ],
)
def test_detokenization_inverts_tokenization(pipeline, caption):
    assert round_trip_captions([caption], pipeline) == [caption]


def test_elided_article_is_separate_word():
    assert split_words(["L'homme"], "blank:fr") == [["l'", "homme"]]


def test_round_tripped_reference_gets_maximum_score():
    captions = ["A T-shirt on a line.", "The man's hat is red!", "Dogs don't fly", "It is 3.5 m up"]
    scores = Scorer([[caption] for caption in captions]).score(round_trip_captions(captions))
    assert scores.per_image["CIDEr-D"] == pytest.approx(10)
    assert scores.corpus["BLEU-4"] == pytest.approx(1)


def test_random_text_yields_normalized_words():
    rng = random.Random(0)
    fragments = [
        *"aBéİß5 \n\u2028.,'\u2019\"-/<>(&$男\u0301\u200b",
        *SPECIAL_TOKENS,
        "n't",
        "'s",
        "St.",
    ]
    captions = ["".join(rng.choices(fragments, k=rng.randrange(12))) for _ in range(1500)]
    tokenized = split_words(captions, ENGLISH_PIPELINE)
    assert len(tokenized) == len(captions)
    for word in {word for words in tokenized for word in words}:
        assert word.split() == [word]
        assert word not in SPECIAL_TOKENS
        assert word == unicodedata.normalize("NFC", word.lower())
        assert word.strip(".,'\"-/<>(")


def test_round_trip_preserves_ptb_tokens_of_real_references(public_data_directory):
    lines = (public_data_directory / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    coco = json.loads((public_data_directory / "coco-test/references.json").read_text())[
        "annotations"
    ]
    captions = [line.split(None, 1)[1] for line in lines] + [row["caption"] for row in coco]
    pairs = zip(captions, round_trip_captions(captions), strict=True)
    mismatches = [
        original for original, decoded in pairs if tokenize(original) != tokenize(decoded)
    ]
    # The PTB tokenizer keeps brackets as tokens; `split_words` drops them as punctuation.
    assert len([caption for caption in mismatches if not set("()[]") & set(caption)]) <= 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sl_core_news_md", "python -m spacy download sl_core_news_md"),
        ("german", "blank:de"),
        ("numpy", "neither an installed spaCy pipeline"),
    ],
)
def test_missing_pipeline_error_includes_install_hint(name, message):
    with pytest.raises(UserError, match=message):
        require_pipeline(name)


def test_tokenization_requires_no_installed_model():
    assert split_words(["Pes teče."], "sl_core_news_md") == [["pes", "teče"]]


def test_unknown_language_error_includes_pipeline_name():
    with pytest.raises(UserError, match="blank:qq"):
        split_words(["a"], "blank:qq")


def test_spacy_is_imported_lazily():
    program = (
        "import sys, refinecap.text.corpus, refinecap.text.tagging as tagging;"
        "tagging.require_pipeline('blank:en'); sys.exit('spacy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
