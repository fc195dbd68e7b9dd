import unicodedata

import pytest

from refinecap.datasets.references import read_references
from refinecap.errors import UserError
from refinecap.metrics.evaluation import build_signature, evaluate_systems, resolve_tokenizer
from refinecap.metrics.inputs.results import read_results
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.tokenizers.language import detect_language
from refinecap.metrics.tokenizers.selection import detect_tokenizer, tokenize_caption
from tests.metrics.oracle import compute_pycocoevalcap_scores


@pytest.mark.parametrize(
    ("caption", "tokenizer", "language", "expected_tokens"),
    [
        ("The café (北京) sign.", "ptb-normalized", "en", "the café -lrb- 北京 -rrb- sign"),
        ("dog, man, grass", "ptb-normalized", None, "dog man grass"),
        ("男人 骑 马 。", "ptb-normalized", "zh", "男人 骑 马 。"),
        ("男人穿T恤、骑2.5米的马。", "char", "zh", "男 人 穿 t 恤 骑 2.5 米 的 马"),
        ("草地上有 2 只小狗在跑", "char", "zh", "草 地 上 有 2 只 小 狗 在 跑"),
        ("犬が「ボール」を追う。", "char", "ja", "犬 が ボ ー ル を 追 う"),
        ("สุนัขวิ่งบนหญ้า แมวนอนหลับ", "char", "th", "สุ นั ข วิ่ ง บ น ห ญ้ า แ ม ว น อ น ห ลั บ"),
        ("สุนัข วิ่ง บน หญ้า", "unicode", "th", "สุนัข วิ่ง บน หญ้า"),
        ("개가 달린다.", "unicode", "ko", "개가 달린다"),
        ("ನಾಯಿ ಓಡುತ್ತಿದೆ.", "unicode", "xx", "ನಾಯಿ ಓಡುತ್ತಿದೆ"),
        ("एक कुत्ता घास पर है। ।", "unicode", "hi", "एक कुत्ता घास पर है"),
        ("كلب، يجري؟", "unicode", "xx", "كلب يجري"),
        ("Ein „T-Shirt“ auf der Tür", "unicode", "de", "ein t-shirt auf der tür"),
    ],
)
def test_references_determine_tokenizer_and_language(caption, tokenizer, language, expected_tokens):
    assert (detect_tokenizer([caption]), detect_language([caption])) == (tokenizer, language)
    assert tokenize_caption(caption, tokenizer) == expected_tokens.split()


def test_english_references_with_outliers_keep_ptb_tokenizer():
    assert detect_tokenizer(["a dog"] * 20 + ["一只狗在跑"]) == "ptb-normalized"


@pytest.mark.parametrize(
    "references",
    [
        "dog, park, ball|man, hat, men|tag, war, die|cat, bin, mat",
        "man holding dog|men walking dog|dog under table",
        "Rio de Janeiro skyline|La Paz at night|Los Angeles downtown|El Paso street",
        "crème brûlée on a plate|a café au lait|jalapeño poppers|sautéed mushrooms in a pan",
        "Beyoncé at a concert|Pelé kicks a ball|Björk on stage",
        "letter a|letter e|letter o|letter i|letter u",
        "a cell in a dish|10 \u03bcm|5 \u03bcm",
        "a sign that says 東京ラーメン専門店です|A shop sign: 東京ラーメン専門店|a dog",
        "東京|a dog|a cat|a bird",
        "#sunsetlover #instagood #nofilter|Parus major|Quercus robur",
    ],
)
def test_unusual_english_is_not_detected_as_another_language(references):
    captions = references.split("|")
    assert detect_language(captions) in ("en", None)
    assert detect_tokenizer(captions) == "ptb-normalized"


@pytest.mark.parametrize(
    ("references", "expected_language"),
    [
        ("um cachorro corre na grama|a mulher olha a praia|o menino joga a bola no parque", "pt"),
        ("un cane corre in un parco|una donna in spiaggia|due bambini giocano a calcio", "it"),
        ("mbwa anakimbia katika bustani|mwanamke amevaa kofia|watoto wanacheza mpira", "xx"),
        ("un chat noir sur une table|un train en gare|un bus rouge dans une rue", "fr"),
        ("EIN HUND LIEGT AUF DEM SOFA", "de"),
    ],
)
def test_ascii_text_in_another_language_is_detected(references, expected_language):
    assert detect_language(references.split("|")) == expected_language


def test_unspaced_captions_are_rejected_only_against_segmented_references(tmp_path):
    def select_tokenizer(reference):
        (tmp_path / "references.csv").write_text(f"image,caption\na.jpg,{reference}\n", "utf-8")
        images = read_references(tmp_path / "references.csv")
        return resolve_tokenizer("auto", images, [read_results(tmp_path / "results.json")])

    (tmp_path / "results.json").write_text('{"a.jpg": "一只狗在草地上跑"}', "utf-8")
    assert select_tokenizer("a dog runs") == "ptb-normalized"
    with pytest.raises(UserError, match="--tokenizer char"):
        select_tokenizer("一只 狗 在 跑")


def test_unspaced_chinese_matches_pycocoevalcap_on_characters():
    references = [["黑猫睡在沙发上。", "一只猫在睡觉。"], ["男孩在雪地里滑雪。"]]
    captions = ["一只黑猫在沙发上", "男孩在滑雪"]
    scorer = Scorer(references)
    expected = compute_pycocoevalcap_scores(
        [[list(text[:-1]) for text in texts] for texts in references], list(map(list, captions))
    )
    assert scorer.score(captions).corpus == pytest.approx({k: v[0] for k, v in expected.items()})
    assert "|tok:char|" in build_signature(scorer, [])
    assert Scorer(references, "ptb").score(captions).corpus["ROUGE-L"] == 0


def test_markers_are_removed_from_both_sides_except_under_ptb():
    references, captions = [["<start> a dog <end>"], ["a cat"]], ["a dog", "startseq a cat endseq"]
    assert Scorer(references).score(captions).corpus["ROUGE-L"] == 1
    assert Scorer(references, "ptb").score(captions).corpus["ROUGE-L"] < 1


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_scores_do_not_depend_on_normalization_form(form):
    references = [["a caf\xe9-bar"], ["a cre\u0300me cake"]]
    captions = [unicodedata.normalize(form, texts[0]) for texts in references]
    assert Scorer(references).score(captions).corpus["ROUGE-L"] == 1


@pytest.mark.parametrize("reference", ["η γάτα κοιμάται", "Ein Hund liegt auf dem Sofa"])
def test_meteor_is_omitted_for_other_languages(reference, capsys):
    system = Scorer([[reference], [reference]]), ["δύο σκύλοι", "eine Katze"]
    (scores,) = evaluate_systems([system], ["METEOR", "ROUGE-L"])
    assert scores.corpus == {"ROUGE-L": 0}
    assert "not in English" in capsys.readouterr().err
    with pytest.raises(UserError, match="not in English"):
        evaluate_systems([system], ["METEOR"])
