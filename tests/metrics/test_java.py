import shutil
import sys

import pytest

from refinecap.errors import UserError
from refinecap.metrics import spice
from refinecap.metrics.evaluation import evaluate_systems
from refinecap.metrics.java import run_java
from refinecap.metrics.meteor import require_meteor
from refinecap.metrics.scorer import Scorer

requires_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")

# (caption, references, expected score from pycocoevalcap 1.2's `Meteor`)
METEOR_CASES = [
    ("a dog is running on a lawn", ["A dog runs on the grass.", "a puppy is running"], 0.267337753),
    ("A man rides a bike.", ["a man rides a bike"], 1.0),
    ("a cat sleeping on the couch", ["two cats sleep on a sofa", "cats on a couch"], 0.305514486),
    (".", ["a red bus"], 0.0),
    ("a caf\xe9 at night", ["a caf\xe9 sign ||| at\rnight"], 0.209964687),
    ("pizza", ["a boy"], 0.0),
]
EXPECTED_CORPUS_METEOR = 0.269369468
SYSTEM = (
    Scorer([references for _, references, _ in METEOR_CASES]),
    [caption for caption, *_ in METEOR_CASES],
)


@requires_java
def test_meteor_matches_pycocoevalcap_in_german_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "de_DE.ISO-8859-1")
    for variable in ("JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS"):
        monkeypatch.setenv(variable, "-Duser.language=de -Duser.country=DE")
    require_meteor()
    separator_system = Scorer([['a <b c="|||"> sign'], ["a dog"]]), ["a cat", "a dog"]
    separator_scores, scores = evaluate_systems([separator_system, SYSTEM], ["METEOR"])
    assert scores.per_image["METEOR"] == pytest.approx([row[-1] for row in METEOR_CASES], abs=1e-8)
    assert scores.corpus == pytest.approx({"METEOR": EXPECTED_CORPUS_METEOR}, abs=1e-8)
    assert separator_scores.per_image["METEOR"][1] == 1


@requires_java
def test_meteor_matches_expected_coco_score(coco_captions):
    (scores,) = evaluate_systems(
        [(Scorer(coco_captions["references"]), coco_captions["puret"])], ["METEOR"]
    )
    assert scores.corpus["METEOR"] == pytest.approx(0.30191, abs=5e-6)


def test_missing_java_skips_meteor_unless_requested(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"openjdk.*score\.meteor=false"):
        require_meteor()
    with pytest.raises(UserError, match="needs Java"):
        evaluate_systems([SYSTEM], ["METEOR", "CIDEr-D"])
    (scores,) = evaluate_systems([SYSTEM])
    assert list(scores.corpus) == ["BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L", "CIDEr-D"]
    assert "Skipping METEOR" in capsys.readouterr().err


def test_java_failure_error_includes_stderr(fake_java):
    fake_java("echo 'Could not reserve enough space' >&2; exit 1")
    with pytest.raises(UserError, match="Could not reserve enough space"):
        require_meteor()
    # The input exceeds the pipe buffer, and the process exits without reading it.
    large_system = Scorer([[f"image {index} " * 40] for index in range(1000)]), ["a"] * 1000
    with pytest.raises(UserError, match="Could not reserve enough space"):
        evaluate_systems([large_system], ["METEOR"])


def test_malformed_meteor_output_raises_user_error(fake_java):
    fake_java("head -c 200000 /dev/zero >&2; echo 'Error: specify hypothesis'")
    with pytest.raises(UserError, match=r"(?s)0 of 6 captions.*specify hypothesis"):
        evaluate_systems([SYSTEM], ["METEOR"])


def test_java_timeout_raises_user_error(fake_java):
    fake_java("exec sleep 30")
    with pytest.raises(UserError, match="timed out"):
        run_java("METEOR", [], timeout_seconds=0.1)


@pytest.fixture
def spice_jars(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    for name in ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar"):
        (tmp_path / "lib" / name).touch()
    monkeypatch.setattr(spice, "find_jar_directory", lambda metric: tmp_path)


FAKE_SPICE_SCRIPT = """
import json, sys
arguments = sys.argv
if "-out" in arguments:
    records = []
    for request in json.load(open(arguments[arguments.index("-cache") - 1])):
        f_score = len(request["test"].split()) / 10
        records.append({"image_id": request["image_id"], "scores": {"All": {"f": f_score}}})
    json.dump(records[::-1], open(arguments[arguments.index("-out") + 1], "w"))
"""


def test_spice_scores_are_ordered_by_image_id(fake_java, spice_jars, tmp_path):
    (tmp_path / "fake.py").write_text(FAKE_SPICE_SCRIPT)
    fake_java(f'exec "{sys.executable}" "{tmp_path}/fake.py" "$@"')
    (scores,) = evaluate_systems([SYSTEM], ["SPICE"])
    assert scores.per_image["SPICE"] == pytest.approx([0.7, 0.5, 0.6, 0, 0.4, 0.1])
    assert scores.corpus["SPICE"] == pytest.approx(2.3 / 6)


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ("echo 'no parser' >&2; exit 1", "no parser"),
        ("exit 0", "no score"),
        ("echo 'OpenJDK for linux-amd64 JRE (17.0.2+8)'", "version 17"),
    ],
)
def test_spice_failure_preserves_other_metrics(
    fake_java, spice_jars, capsys, script, expected_message
):
    fake_java(script)
    (scores,) = evaluate_systems([SYSTEM], ["CIDEr-D", "SPICE"])
    assert list(scores.corpus) == ["CIDEr-D"]
    assert expected_message in capsys.readouterr().err


def test_missing_spice_jars_error_includes_download_command(monkeypatch, tmp_path):
    monkeypatch.setattr(spice, "find_jar_directory", lambda metric: tmp_path)
    with pytest.raises(UserError, match="get_stanford_models"):
        spice.require_spice()
