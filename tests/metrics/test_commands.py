import json
import random

import pytest
from click.testing import CliRunner

from refinecap.commands.compare import compare
from refinecap.commands.score import score
from refinecap.errors import UserError
from refinecap.metrics.inputs.results import parse_results
from refinecap.metrics.scorer import Scorer
from refinecap.metrics.tables import format_table
from tests.metrics.caption_generators import generate_simple_caption

_rng = random.Random(0)
REFERENCES = {
    image_id: [generate_simple_caption(_rng) for _ in range(3)] for image_id in range(1, 41)
}
ACCURATE_CAPTIONS = {image_id: f"{REFERENCES[image_id][0]} here" for image_id in range(11, 41)}
RANDOM_CAPTIONS = {image_id: generate_simple_caption(_rng) for image_id in ACCURATE_CAPTIONS}
EXPECTED_SCORES = (
    Scorer([REFERENCES[image_id] for image_id in ACCURATE_CAPTIONS])
    .score(list(ACCURATE_CAPTIONS.values()))
    .corpus
)
NATIVE_METRICS_OPTION = "--metrics=BLEU,ROUGE-L,CIDEr-D"


def build_records(captions):
    return [{"image_id": image_id, "caption": text} for image_id, text in captions.items()]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    images = [
        {
            "cocoid": image_id,
            "filename": f"{image_id}.jpg",
            "split": "test" if image_id in ACCURATE_CAPTIONS else "val",
            "sentences": [{"raw": text} for text in texts],
        }
        for image_id, texts in REFERENCES.items()
    ]
    files = {
        "data": {"images": images},
        "accurate": build_records(ACCURATE_CAPTIONS),
        "random": build_records(RANDOM_CAPTIONS),
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke_command(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


_RECORDS, _PAIRS = build_records(ACCURATE_CAPTIONS), ACCURATE_CAPTIONS.items()
_BOM = "\ufeff"
RESULT_FILES = {
    "results.json": json.dumps(_RECORDS[::-1]),
    "text-ids.json": _BOM + json.dumps(build_records({str(key): text for key, text in _PAIRS})),
    "float-ids.json": json.dumps(build_records({float(key): text for key, text in _PAIRS})),
    "mapping.json": json.dumps({key: [text.replace(" ", "\r")] for key, text in _PAIRS}),
    "wrapped.json": json.dumps({"annotations": _RECORDS}),
    "paths.json": json.dumps([{"image": f"x/{key}.jpg", "caption": text} for key, text in _PAIRS]),
    "lines.jsonl": "\r\n".join(map(json.dumps, _RECORDS)),
    "lines.json": _BOM + "\r\n".join(map(json.dumps, _RECORDS)),
    "table.csv": "Image;Caption\n" + "\n".join(f"{key}.jpg;{text}" for key, text in _PAIRS),
    "ids.csv": "image_id,caption\n" + "\n".join(f"{key},{text}" for key, text in _PAIRS),
}


@pytest.mark.parametrize("name", RESULT_FILES)
def test_score_infers_split_for_each_result_format(working_directory, name):
    (working_directory / name).write_text(RESULT_FILES[name], encoding="utf-8")
    result = invoke_command(score, name, "data.json", NATIVE_METRICS_OPTION, "--json")
    assert json.loads(result.stdout) == pytest.approx(EXPECTED_SCORES, abs=1e-12)
    assert "images:30|nrefs:3|" in result.stderr


def test_score_reports_missing_extra_and_duplicate_ids(working_directory):
    records = [*build_records(ACCURATE_CAPTIONS)[2:], *build_records({999: "a dog", "40": "again"})]
    (working_directory / "mismatched.json").write_text(json.dumps(records))
    result = invoke_command(score, "mismatched.json", "data.json", NATIVE_METRICS_OPTION)
    assert result.exit_code == 1
    assert "2 missing (no caption): 11, 12" in result.stderr
    assert "1 extra (not in the references' test split): 999" in result.stderr
    assert "1 duplicate (more than one caption): 40" in result.stderr
    result = invoke_command(score, "accurate.json", "data.json", "--split", "val")
    assert "10 missing" in result.stderr


def test_parse_results_preserves_duplicate_mapping_keys():
    assert parse_results("x", b'{"1": "a", "1": "b"}').captions == [("1", "a"), ("1", "b")]


def test_corrupt_results_parse_or_raise_user_error():
    rng = random.Random(0)
    valid_json = json.dumps(build_records(dict(list(ACCURATE_CAPTIONS.items())[:2]))).encode()
    values = [None, 1.5, True, "a", [], {}, [[]], ["a"], {"caption": 1}, "a" * 10_001]
    documents = [
        json.dumps([{"image_id": image_id, "caption": caption}]).encode()
        for image_id in values
        for caption in values
    ]
    documents += [
        json.dumps(content).encode()
        for value in values
        for content in (value, [value], {"1": value})
    ]
    for _ in range(300):
        offset = rng.randrange(len(valid_json))
        documents.append(
            valid_json[:offset] + rng.randbytes(rng.randint(0, 2)) + valid_json[offset + 2 :]
        )
    for document in documents:
        try:
            captions = parse_results("corrupt.json", document).captions
        except UserError as error:
            assert "corrupt.json" in str(error)
        else:
            assert all(type(image_id) is type(text) is str for image_id, text in captions)
            assert 0 < max(len(text) + 1 for _, text in captions) <= 10_001


def test_score_warns_about_cider_on_single_image(working_directory):
    (working_directory / "one.json").write_text(json.dumps(build_records({1: "a dog"})))
    (working_directory / "references.json").write_text(
        json.dumps({"annotations": build_records({1: "a dog"})})
    )
    result = invoke_command(score, "one.json", "references.json", NATIVE_METRICS_OPTION)
    assert "CIDEr-D is always 0" in result.stderr


def test_metrics_option_normalizes_names():
    result = invoke_command(score, "accurate.json", "data.json", "--metrics", "cider, bleu_4")
    lines = result.stdout.splitlines()
    assert lines[:2] == [f"{name:<8} {EXPECTED_SCORES[name]:.5f}" for name in ("BLEU-4", "CIDEr-D")]
    assert lines[2].startswith("Signature: ")
    result = invoke_command(score, "accurate.json", "data.json", "--metrics=blue")
    assert "Unknown metric 'blue'" in result.stderr


def test_signature_depends_on_reference_content_not_order(working_directory):
    def get_signature():
        result = invoke_command(score, "accurate.json", "data.json", NATIVE_METRICS_OPTION)
        return result.stdout.splitlines()[-1]

    original_signature = get_signature()
    data = json.loads((working_directory / "data.json").read_text())
    data["images"].reverse()
    (working_directory / "data.json").write_text(json.dumps(data))
    assert get_signature() == original_signature
    data["images"][0]["sentences"][0]["raw"] = "another caption"
    (working_directory / "data.json").write_text(json.dumps(data))
    assert get_signature() != original_signature


def test_compare_reports_confidence_interval_of_difference(working_directory):
    options = ["--references=data.json", NATIVE_METRICS_OPTION, "--resamples=500"]
    result = invoke_command(
        compare, "random.json", "accurate.json", *options, "--json", "--html=page.html"
    )
    differences = json.loads(result.stdout)
    assert {name: row["b"] for name, row in differences.items()} == pytest.approx(EXPECTED_SCORES)
    for row in differences.values():
        assert list(row) == ["a", "b", "low", "high", "p"]
        assert 0 < row["low"] < row["b"] - row["a"] < row["high"]
    assert "B is better on BLEU-1" in result.stderr
    assert "not training seeds" in result.stderr
    assert ACCURATE_CAPTIONS[11] in (working_directory / "page.html").read_text(encoding="utf-8")

    markdown = invoke_command(
        compare, "accurate.json", "random.json", *options, "--markdown"
    ).stdout
    assert f"| CIDEr-D | {EXPECTED_SCORES['CIDEr-D']:.4f} |" in markdown
    assert "A is better" in markdown
    multi_seed_output = invoke_command(
        compare, "accurate.json,random.json", "random.json, accurate.json", *options
    ).stdout
    assert "No significant difference" in multi_seed_output
    assert "(2 for A, 2 for B)" in multi_seed_output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["accurate.json", "val.json", "--references=data.json"], "different images"),
        (["accurate.json,accurate.json", "random.json", "--references=data.json"], "once"),
        (
            ["accurate.json", "missing.json", "--references=data.json"],
            "Caption file not found: missing.json",
        ),
        (["accurate.json", "random.json"], "Pass --references"),
        (["HEAD", "accurate.json"], "not in a DVC project"),
        (["accurate.json", "random.json", "--html=accurate.json"], "must end in .html"),
    ],
)
def test_compare_rejects_invalid_arguments(working_directory, arguments, message):
    (working_directory / "val.json").write_text(
        json.dumps(build_records(dict.fromkeys(range(1, 11), "a dog")))
    )
    result = invoke_command(compare, *arguments, NATIVE_METRICS_OPTION)
    assert result.exit_code != 0
    assert message in result.stderr


def test_format_table_escapes_markup():
    rows = [[r"a_b|\input{x} <i>", "5%"]]
    assert r"a\_b\|\\input{x} \<i>" in format_table(["", "p"], rows, "markdown")
    latex = format_table(["", "p"], rows, "latex")
    assert r"a\_b\textbar{}\textbackslash{}input\{x\} \textless{}i\textgreater{} & 5\% \\" in latex


def test_unspaced_captions_with_segmented_references_require_tokenizer_option(tmp_path):
    (tmp_path / "spaced.csv").write_text("image,caption\n1.jpg,小狗 在 跑\n2.jpg,黑猫 在 睡觉\n")
    (tmp_path / "unspaced.json").write_text(
        json.dumps({"1.jpg": "小狗在跑", "2.jpg": "黑猫在睡觉"})
    )
    arguments = ["unspaced.json", "spaced.csv", "--json"]
    assert "--tokenizer char" in CliRunner().invoke(score, arguments).stderr
    result = CliRunner().invoke(score, [*arguments, "--tokenizer", "char"])
    assert json.loads(result.stdout)["ROUGE-L"] == 1
    arguments = ["unspaced.json", "unspaced.json", "--references=spaced.csv", "--tokenizer=ptb"]
    assert "tok:ptb3.4.1-raw" in CliRunner().invoke(compare, arguments).stdout
