import random
import subprocess
import sys
import unicodedata
from itertools import product

import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from refinecap.metrics.cider import compute_cider_d
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.statistics.ngrams import References, Sentences, compute_offsets
from refinecap.metrics.tokenizers.ptb import tokenize
from tests.metrics.caption_generators import generate_edge_case_captions, generate_simple_caption
from tests.metrics.oracle import compute_pycocoevalcap_scores


def build_sentences(sequences):
    word_ids = np.array([word_id for sequence in sequences for word_id in sequence], dtype=np.int64)
    return Sentences(word_ids, np.cumsum([0, *map(len, sequences)]))


def assert_scores_match_pycocoevalcap(references, captions):
    scorer = Scorer(references)
    actual = scorer.score(captions)
    tokens = [tokenize(unicodedata.normalize("NFC", caption)) for caption in captions]
    expected = compute_pycocoevalcap_scores(scorer.reference_tokens, tokens)
    assert list(actual.corpus) == list(expected)
    for name, (corpus_score, image_scores) in expected.items():
        assert actual.corpus[name] == pytest.approx(corpus_score, abs=1e-12)
        np.testing.assert_allclose(actual.per_image[name], image_scores, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_random_corpus_scores_match_pycocoevalcap(seed):
    rng = random.Random(seed)
    max_length, image_count = rng.choice([1, 2, 5, 12, 90]), rng.randint(1, 12)
    references = [
        ["dog", *(generate_simple_caption(rng, 0, max_length) for _ in range(rng.randint(0, 6)))]
        for _ in range(image_count)
    ]
    captions = [
        rng.choice([*reference_set, generate_simple_caption(rng, 0, max_length), "new"])
        for reference_set in references
    ]
    assert_scores_match_pycocoevalcap(references, captions)


def test_edge_case_and_empty_caption_scores_match_pycocoevalcap():
    texts = generate_edge_case_captions(300, 1)
    references = [texts[start : start + 3] for start in range(0, 300, 3)]
    captions = [f"{reference_set[0]} {reference_set[1]}" for reference_set in references]
    references += [["."], ["a 2 1/2 inch nail"]]
    captions += ["!", "2 1/2 nail"]
    assert_scores_match_pycocoevalcap(references, captions)


def test_coco_scores_match_pycocoevalcap(coco_captions):
    assert_scores_match_pycocoevalcap(
        coco_captions["references"][:400], coco_captions["sampled-1"][:400]
    )


def test_scorer_reproduces_expected_coco_scores(coco_captions):
    scores = Scorer(coco_captions["references"]).score(coco_captions["puret"]).corpus
    expected = [0.82128, 0.67319, 0.52987, 0.40887, 0.60125, 1.38160]
    assert list(scores.values()) == pytest.approx(expected, abs=5e-6)


def test_scorer_is_stateless_across_calls():
    scorer = Scorer([["a dog runs"], ["a cat sits"]])
    initial_scores = scorer.score(["a new dog", "odd cat"]).corpus
    scorer.score(["odd words here", "and more new ones"])
    assert scorer.score(["a new dog", "odd cat"]).corpus == initial_scores
    assert list(scorer.score(["a", "b"], ["CIDEr-D"]).corpus) == ["CIDEr-D"]


def test_nfc_and_nfd_captions_score_equally():
    forms = ("a caf\xe9", "a cafe\u0301")
    for reference, caption in product(forms, forms):
        scores = Scorer([[reference], ["a dog"]]).score([caption, "a dog"])
        assert scores.corpus["ROUGE-L"] == 1


def test_cider_supports_multiple_candidates_per_image():
    rng = np.random.default_rng(0)

    def generate_sequences(count, vocabulary_size):
        return [
            rng.integers(vocabulary_size, size=rng.integers(1, 9)).tolist() for _ in range(count)
        ]

    def format_sentence(sentence):
        return " ".join(map(str, sentence))

    reference_sets = [generate_sequences(rng.integers(1, 5), 5) for _ in range(6)]
    reference_sentences = build_sentences(
        [sentence for reference_set in reference_sets for sentence in reference_set]
    )
    references = References(
        reference_sentences,
        compute_offsets([len(reference_set) for reference_set in reference_sets]),
    )
    candidates = generate_sequences(18, 8)  # word ids 5 to 7 occur in no reference
    permutation = rng.permutation(18)
    actual = compute_cider_d(
        references, build_sentences([candidates[i] for i in permutation]), permutation % 6
    )

    ground_truth = {
        i: list(map(format_sentence, reference_set))
        for i, reference_set in enumerate(reference_sets)
    }
    batches = (
        {i: [format_sentence(candidates[start + i])] for i in range(6)} for start in (0, 6, 12)
    )
    expected = np.concatenate(
        [Cider().compute_score(ground_truth, results)[1] for results in batches]
    )
    np.testing.assert_allclose(actual, expected[permutation], atol=1e-12)


def test_scoring_modules_avoid_slow_imports():
    code = (
        "import sys, refinecap.metrics.scorer;"
        "assert 'refinecap.metrics.java' not in sys.modules;"
        "import refinecap.metrics.comparison;"
        "print({'torch', 'numba', 'pandas', 'scipy', 'pydantic', 'dvc'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert process.stdout == "set()\n"
