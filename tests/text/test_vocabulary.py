import random

import numpy as np
import pytest

from refinecap.errors import UserError
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, PAD, SPECIAL_TOKENS, Vocabulary

BASE_VOCABULARY = Vocabulary((*SPECIAL_TOKENS, "a", "dog", "runs"), ("runs", "dog"))
OTHER_VOCABULARY = Vocabulary((*SPECIAL_TOKENS, "cat", "a", "sits", "dog"), ("cat", "dog"))


def test_decode_stops_at_end_or_pad_token():
    assert (
        BASE_VOCABULARY.decode([4, 5, END, 6])
        == BASE_VOCABULARY.decode(np.array([4, 5, PAD, 6]))
        == "a dog"
    )
    assert BASE_VOCABULARY.decode([END]) == ""


def test_extension_preserves_existing_token_ids():
    same_concepts, merged_concepts = (
        BASE_VOCABULARY.merge_entries(OTHER_VOCABULARY, keep_concepts)
        for keep_concepts in (True, False)
    )
    assert same_concepts.words == merged_concepts.words == (*BASE_VOCABULARY.words, "cat", "sits")
    assert same_concepts.concept_ids.tolist() == [6, 5]
    assert merged_concepts.concept_ids.tolist() == [6, 5, 7]


def test_vocabulary_save_load_round_trip(tmp_path):
    vocabulary = Vocabulary((*SPECIAL_TOKENS, "马", "é"), ("马",), unspaced=True)
    vocabulary.save(tmp_path / "vocabulary.json")
    assert Vocabulary.load(tmp_path / "vocabulary.json") == vocabulary


@pytest.mark.parametrize(
    "overrides",
    [
        {"words": None},
        {"words": ["a", "dog", "runs"]},
        {"words": [*BASE_VOCABULARY.words, "a"]},
        {"words": [*BASE_VOCABULARY.words, 7]},
        {"words": [*BASE_VOCABULARY.words, ""]},
        {"concepts": ["cat"]},
        {"concepts": ["<end>"]},
        {"unspaced": "no"},
    ],
)
def test_corrupt_vocabulary_is_rejected(overrides):
    with pytest.raises(UserError, match="corrupt"):
        Vocabulary.from_dict({**BASE_VOCABULARY.to_dict(), **overrides})


@pytest.mark.parametrize("seed", range(10))
def test_corpus_matches_nested_list_implementation(seed, tmp_path):
    rng = random.Random(seed)
    words = ["a", "dog", "runs", "cat", "sits", "é"]
    images = [
        [rng.choices(words, k=rng.randrange(4)) for _ in range(rng.randrange(4))] for _ in range(12)
    ]
    ids, splits = [*range(11), "x.jpg"], rng.choices(["train", "val", "test"], k=12)
    Corpus.from_words(ids, splits, images).save(tmp_path / "corpus")
    corpus = Corpus.load(tmp_path / "corpus")
    assert corpus.ids == ids
    assert corpus.get_split_rows("val").tolist() == [
        row for row in range(12) if splits[row] == "val"
    ]

    captions = np.split(corpus.words, corpus.caption_starts[1:-1])
    for row, image in enumerate(images):
        image_captions = captions[corpus.image_starts[row] : corpus.image_starts[row + 1]]
        actual = [[corpus.lexicon[index] for index in caption] for caption in image_captions]
        assert actual == [caption for caption in image if caption]

    all_words = [word for image in images for caption in image for word in caption]
    pairs = set(zip(all_words, corpus.encode(BASE_VOCABULARY).tolist(), strict=True))
    assert len(pairs) == len(set(all_words)) == len({token for _, token in pairs})
    for word, token in pairs:
        assert (
            token == BASE_VOCABULARY.words.index(word)
            if word in BASE_VOCABULARY.words
            else token >= len(BASE_VOCABULARY)
        )

    rows = rng.choices(range(12), k=seed)
    expected = [
        [any(concept in caption for caption in images[row]) for concept in BASE_VOCABULARY.concepts]
        for row in rows
    ]
    assert corpus.compute_concept_labels(BASE_VOCABULARY, np.array(rows)).tolist() == expected
