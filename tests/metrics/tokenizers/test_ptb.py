import json
import shutil

import pytest

from refinecap.metrics.tokenizers.ptb import tokenize
from tests.metrics.caption_generators import generate_edge_case_captions, generate_fuzz_strings
from tests.metrics.oracle import run_java_tokenizer

requires_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")


def find_mismatches(captions):
    pairs = zip(captions, run_java_tokenizer(captions), strict=True)
    return [
        (caption, expected) for caption, expected in pairs if tokenize(caption, "A dog") != expected
    ]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A man's T-shirt, size 3.5!", "a man 's t-shirt size 3.5"),
        ("They don\u2019t (cannot) go", "they do n't -lrb- can not -rrb- go"),
        ('"Mr. Li" \u2014 on Main St.', "mr. li on main st."),
        ("The letter B.", "the letter b"),
        ("a man in a white t.", "a man in a white t."),
        ("the letter B. on a wall", "the letter b. on a wall"),
        ("2 1/2 cakes for \xa35 :)", "2\xa01/2 cakes for # 5 :-rrb-"),
        ("a\rdog\n on\u2028a  mat", "a dog on a mat"),
        (".", ""),
    ],
)
def test_tokenize_returns_expected_tokens(caption, expected):
    assert " ".join(tokenize(caption)) == expected


@requires_java
def test_generated_captions_match_java_tokenizer():
    characters = [chr(code) for code in range(0xA0, 0xD800, 23) if code not in (0x2028, 0x2029)]
    character_cases = [f"{char} q{char}q 7{char}7 +{char}" for char in characters]
    captions = generate_edge_case_captions(6000, 0) + generate_fuzz_strings(6000, 0)
    assert find_mismatches(captions + character_cases) == []


@requires_java
def test_real_captions_match_java_tokenizer(public_data_directory, coco_captions):
    captions = [caption for references in coco_captions["references"] for caption in references]
    captions += coco_captions["puret"] + coco_captions["sampled-1"] + coco_captions["sampled-2"]
    for path in (public_data_directory / "coco_captions-photos/annotations").glob("captions*.json"):
        annotations = json.loads(path.read_bytes())["annotations"]
        captions += [annotation["caption"] for annotation in annotations]
    lines = (
        (public_data_directory / "flickr8k/Flickr8k.token.txt")
        .read_text(encoding="utf-8")
        .splitlines()
    )
    captions += [line.split(None, 1)[1] for line in lines]
    assert len(captions) > 80_000
    assert find_mismatches(captions) == []


@pytest.mark.parametrize("substring", ["a,", "a.", "a@", "1-", "<a ", "www.a/", "a-a.", '<a b="'])
def test_long_repetitions_preserve_alphanumeric_characters(substring):
    text = substring * (5000 // len(substring))
    assert [*filter(str.isalnum, "".join(tokenize(text)))] == [*filter(str.isalnum, text)]


@requires_java
@pytest.mark.parametrize("next_caption", ["a dog", "The dog", "Dogs", "2 dogs"])
def test_final_period_matches_java_tokenizer_for_next_caption(next_caption):
    captions = ["a white t.", "The letter B. ", "bus no.", "a t.v.", "a dog.", "plan-b.", "x."]
    expected = run_java_tokenizer(captions, next_caption)
    assert [tokenize(caption, next_caption) for caption in captions] == expected
