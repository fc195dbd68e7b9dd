import numpy as np
import pytest
import torch
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider_scorer import CiderScorer
from pycocoevalcap.rouge.rouge import Rouge

from refinecap.params import BUILT_IN_REWARDS, ScstParams
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, SPECIAL_TOKENS, UNKNOWN, Vocabulary
from refinecap.training.rewards import RewardScorer
from tests import toys


def compute_pycocoevalcap_scores(references, image, caption, include_end_token):
    """Score `caption` with document frequencies from all of `references`."""
    scorer = CiderScorer()
    for index, image_references in enumerate(references):
        suffix = " <end>" * include_end_token
        scorer += (
            caption if index == image else "x",
            [" ".join(words) + suffix for words in image_references],
        )
    pair = {0: [" ".join(words) + suffix for words in references[image]]}, {0: [caption]}
    bleu_scores = Bleu(4).compute_score(*pair, verbose=0)[1]
    return {
        "CIDEr-D": scorer.compute_score()[1][image],
        "ROUGE-L": Rouge().compute_score(*pair)[0],
        **{f"BLEU-{order}": scores[0] for order, scores in enumerate(bleu_scores, 1)},
    }


def build_corpus(references, held_out=()):
    splits = ["val"] * len(held_out) + ["train"] * len(references)
    return Corpus.from_words(range(len(splits)), splits, [*held_out, *references])


@pytest.mark.parametrize("include_end_token", [True, False])
@pytest.mark.parametrize("word_count", [4, 7])
def test_rewards_match_pycocoevalcap(include_end_token, word_count):
    generator = np.random.default_rng(word_count)

    def generate_references():
        lengths = generator.integers(1, 14, generator.integers(1, 6))
        return [[f"w{word}" for word in generator.geometric(0.4, n) - 1] for n in lengths]

    references = [generate_references() for _ in range(12)]
    corpus, vocabulary = (
        build_corpus(references, [generate_references(), generate_references()]),
        toys.build_vocabulary(word_count),
    )
    settings = ScstParams(
        rewards=dict.fromkeys(BUILT_IN_REWARDS, 1), reward_end_token=include_end_token
    )
    scorer = RewardScorer(settings, corpus, vocabulary, corpus.get_split_rows("train"), [])
    tokens = torch.zeros(4, 6, 9, dtype=torch.long)
    for caption in tokens.flatten(0, 1):
        length = generator.integers(1, 11)
        words = np.minimum(generator.geometric(0.4, length) - 1, word_count - 1) + len(
            SPECIAL_TOKENS
        )
        caption[: length + 1] = torch.tensor([*words, END])[:9]
    images = np.array([7, 0, 11, 3])
    actual = scorer.score_samples(images + 2, tokens.numpy())
    assert min(scores.max() for scores in actual.values()) > 0.3
    for row, (image, captions) in enumerate(zip(images, tokens, strict=True)):
        for column, caption in enumerate(captions):
            words = [
                vocabulary.words[t]
                for t in toys.strip_padding(caption)
                if include_end_token or t != END
            ]
            expected = compute_pycocoevalcap_scores(
                references, image, " ".join(words), include_end_token
            )
            assert {k: v[row, column] for k, v in actual.items()} == pytest.approx(expected)


def compute_rewards(references, captions, oov_words=()):
    corpus = build_corpus([[caption.split() for caption in image] for image in references])
    vocabulary = Vocabulary(
        SPECIAL_TOKENS + tuple(w for w in corpus.lexicon if w not in oov_words), ()
    )
    tokens = torch.zeros(1, len(captions), 12, dtype=torch.long)
    for row, caption in zip(tokens[0], captions, strict=True):
        ids = [vocabulary.token_to_id.get(word, UNKNOWN) for word in caption.split()] + [END]
        row[: len(ids)] = torch.tensor(ids)
    scorer = RewardScorer(ScstParams(), corpus, vocabulary, corpus.get_split_rows("train"), [])
    return scorer.score_samples(np.array([0]), tokens.numpy())["CIDEr-D"][0].tolist()


def test_complete_sentence_outscores_incomplete_ending():
    references = [
        [
            "a dog runs on the grass",
            "a dog with a ball runs on the grass",
            "a dog plays with a toy",
        ],
        ["a man rides a bike"],
        ["two girls sit on a bench"],
    ]
    captions = ["a dog runs on the grass", "a dog runs on the grass with a"]
    complete, incomplete = compute_rewards(references, captions)
    assert complete > incomplete > 0


def test_unknown_token_matches_no_reference_word():
    references = [["a borzoi"], ["a cat"], ["a cow"]]
    unknown, mismatched = compute_rewards(references, ["a samoyed", "a cow"], oov_words={"borzoi"})
    assert unknown == mismatched == 0
