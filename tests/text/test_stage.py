import importlib.util
from collections import Counter
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from refinecap.datasets.manifest import CaptionedImage, write_captions
from refinecap.metrics.scorer import Scorer
from refinecap.text.corpus import Corpus
from refinecap.text.tagging import count_content_words
from refinecap.text.vocabulary import SPECIAL_TOKENS, Vocabulary
from stages import paths
from stages.vocab import main

ENGLISH_PIPELINE = "en_core_web_sm"
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec(ENGLISH_PIPELINE), reason="requires en_core_web_sm"
)

IMAGES = [
    CaptionedImage("a.jpg", "train", ("A brown dog is running.", "A brown dog is running.")),
    CaptionedImage("b.jpg", "val", ("A zebra.", "A zebra grazes.", "A zebra and a cat.")),
    CaptionedImage("c.jpg", "train", (".",)),
    CaptionedImage("d.jpg", "train", ("The cat is small.", "!", "The dog sees\nthe cat.")),
    CaptionedImage("e.jpg", "test", ()),
]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_vocab_stage(images=IMAGES, **text_params):
    write_captions(paths.REFERENCES, images)
    Path("params.yaml").write_text(yaml.safe_dump({"text": text_params}))
    return CliRunner().invoke(main, catch_exceptions=False)


def build_training_images(*captions):
    return [CaptionedImage(1, "train", captions)]


def test_vocabularies_count_only_train_split_and_break_ties_alphabetically():
    run_vocab_stage(min_count=2, concepts=3)
    vocabulary = Vocabulary.load(paths.VOCABULARY)
    assert vocabulary.words == (*SPECIAL_TOKENS, "dog", "is", "the", "a", "brown", "cat", "running")
    assert vocabulary.concepts == ("dog", "brown", "cat")


def test_concept_count_includes_only_content_word_tags():
    run_vocab_stage(
        build_training_images(*["A dog can swim."] * 3, "A man holds a can.", "A man."), min_count=1
    )
    assert Vocabulary.load(paths.VOCABULARY).concepts == ("dog", "swim", "man", "can", "holds")


def test_content_word_counts_match_unmodified_spacy():
    import spacy

    captions = [text for image in IMAGES for text in image.captions] + ["Two men visit New York"]
    docs = spacy.load(ENGLISH_PIPELINE).pipe(" ".join(text.split()) for text in captions)
    expected = Counter(
        token.lower_ for doc in docs for token in doc if token.pos_ in ("NOUN", "VERB", "ADJ")
    )
    assert count_content_words(captions, ENGLISH_PIPELINE) == expected


def test_hyphenated_compound_counts_as_one_content_word():
    assert count_content_words(["A boy in a red T-shirt."], ENGLISH_PIPELINE)["t-shirt"] == 1


def test_empty_captions_are_logged_and_dropped_with_correct_offsets():
    result = run_vocab_stage(min_count=1)
    assert "no words, excluded from training: 2 (first: image id c.jpg)" in result.stderr
    corpus = Corpus.load(paths.CORPUS)
    assert corpus.ids == [image.id for image in IMAGES]
    assert corpus.image_starts.tolist() == [0, 2, 5, 5, 7, 7]
    last_words = [corpus.lexicon[index] for index in corpus.words[-5:]]
    assert last_words == ["the", "dog", "sees", "the", "cat"]


def test_stage_is_deterministic_and_corpus_encodes_with_previous_vocabulary():
    run_vocab_stage(min_count=1)
    first_outputs = paths.VOCABULARY.read_bytes(), paths.CORPUS.read_bytes()
    old_vocabulary = Vocabulary.load(paths.VOCABULARY)
    run_vocab_stage(min_count=1)
    assert (paths.VOCABULARY.read_bytes(), paths.CORPUS.read_bytes()) == first_outputs
    run_vocab_stage(min_count=3)
    new_vocabulary, corpus = Vocabulary.load(paths.VOCABULARY), Corpus.load(paths.CORPUS)
    assert old_vocabulary.decode(corpus.encode(old_vocabulary)[:5]) == "a brown dog is running"
    assert (corpus.encode(new_vocabulary)[:5] < len(new_vocabulary)).tolist() == [
        False,
        False,
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (build_training_images("..."), "contain no words"),
        (build_training_images("A dog."), "Lower text.min_count"),
        (build_training_images(*["It is in the"] * 5), "there are no concepts"),
    ],
)
def test_insufficient_training_text_fails_with_cause(images, message):
    result = run_vocab_stage(images)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not paths.VOCABULARY.exists()


def test_pipeline_without_tagger_falls_back_to_stop_list():
    result = run_vocab_stage(
        build_training_images("Ein Hund läuft.", "Der Hund und 2 Bälle"),
        min_count=1,
        pipeline="blank:de",
    )
    assert "has no tagger" in result.stderr
    assert Vocabulary.load(paths.VOCABULARY).concepts == ("hund", "bälle", "läuft")


def test_pipeline_directory_with_morphologizer_tags_concepts():
    import spacy
    from spacy.training import Example

    spacy.util.fix_random_seed(0)
    nlp = spacy.blank("de")
    nlp.add_pipe("morphologizer")
    tags = {"pos": ["DET", "NOUN", "VERB", "ADV"]}
    examples = [Example.from_dict(nlp.make_doc("Ein Hund läuft bergab"), tags)]
    optimizer = nlp.initialize(lambda: examples)
    for _ in range(10):
        nlp.update(examples, sgd=optimizer)
    nlp.to_disk("custom_german")
    run_vocab_stage(
        build_training_images("Ein Hund läuft bergab"), min_count=1, pipeline="custom_german"
    )
    assert Vocabulary.load(paths.VOCABULARY).concepts == ("hund", "läuft")


@pytest.mark.parametrize("caption", ["男人骑2匹马", "男 人 骑 2 匹 马"])
def test_chinese_detokenization_matches_training_caption_spacing(caption):
    run_vocab_stage(build_training_images(caption), min_count=1, pipeline="blank:zh")
    vocabulary, corpus = Vocabulary.load(paths.VOCABULARY), Corpus.load(paths.CORPUS)
    assert len(corpus.words) == 6
    assert vocabulary.decode(corpus.encode(vocabulary)) == caption


@pytest.mark.parametrize(
    ("pipeline", "caption", "expected"),
    [
        (ENGLISH_PIPELINE, "男人穿T恤骑马。", "男人穿t恤骑马"),
        (ENGLISH_PIPELINE, "男人 骑 白马 。", "男人 骑 白马 。"),
        (ENGLISH_PIPELINE, "ನಾಯಿ ಓಡುತ್ತಿದೆ.", "ನಾಯಿ ಓಡುತ್ತಿದೆ"),
        ("blank:hi", "कुत्ता दौड़ता है।", "कुत्ता दौड़ता है"),
        ("blank:ja", "犬がボールを追う。", "犬がボールを追う"),
        ("blank:th", "สุนัขวิ่งบนหญ้า", "สุนัขวิ่งบนหญ้า"),
        ("blank:ko", "개가 달린다.", "개가 달린다"),
        ("blank:vi", "Con chó đang chạy.", "con chó đang chạy"),
    ],
)
def test_corpus_words_equal_scorer_tokens(pipeline, caption, expected):
    run_vocab_stage(build_training_images(caption), min_count=1, pipeline=pipeline)
    vocabulary, corpus = Vocabulary.load(paths.VOCABULARY), Corpus.load(paths.CORPUS)
    scorer, words = Scorer([[caption]]), [corpus.lexicon[index] for index in corpus.words]
    assert vocabulary.decode(corpus.encode(vocabulary)) == expected
    assert scorer.reference_tokens[0] == [words] == scorer.tokenize([expected])


def test_english_pipeline_is_replaced_for_german_captions():
    result = run_vocab_stage(build_training_images("Ein Hund läuft auf der Wiese."), min_count=1)
    assert "blank:de is used" in result.stderr
    assert Vocabulary.load(paths.VOCABULARY).concepts == ("hund", "läuft", "wiese")


def test_long_punctuation_run_is_not_passed_to_spacy_whole(monkeypatch):
    from spacy.language import Language

    texts, make_doc = [], Language.make_doc
    monkeypatch.setattr(
        Language, "make_doc", lambda nlp, text: texts.append(text) or make_doc(nlp, text)
    )
    run_vocab_stage(build_training_images("A brown dog" + "!" * 1000), min_count=1)
    assert max(map(len, " ".join(texts).split())) == 64
    assert set(Vocabulary.load(paths.VOCABULARY).words[4:]) == {"a", "brown", "dog"}
