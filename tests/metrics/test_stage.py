import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from refinecap.datasets.manifest import CaptionedImage, write_captions
from refinecap.files import write_text
from refinecap.metrics.tokenizers.ptb import tokenize
from refinecap.predictions import Predictions
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import SPECIAL_TOKENS, Vocabulary
from stages import paths, score
from tests.metrics.oracle import compute_pycocoevalcap_scores

IMAGES = [
    CaptionedImage(1, "train", ("A dog runs.",)),
    CaptionedImage(2, "val", ("A dog runs fast.", "A red dog.")),
    CaptionedImage(3, "val", ("A cat sits.",)),
    CaptionedImage(4, "test", ()),
]
CAPTIONS = {"val": {3: "a dog with a", 2: "a dog runs"}, "test": {4: "a cat"}}
INSTANCES = {
    "categories": [{"id": 1, "name": "dog"}],
    "images": [{"id": 2}, {"id": 3}],
    "annotations": [{"image_id": 2, "category_id": 1}],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    write_captions(paths.REFERENCES, IMAGES)
    write_text(Path("annotations/instances_val.json"), json.dumps(INSTANCES))
    words = [list(map(tokenize, image.captions)) for image in IMAGES]
    image_ids, splits = [image.id for image in IMAGES], [image.split for image in IMAGES]
    Corpus.from_words(image_ids, splits, words).save(paths.CORPUS)
    vocabulary = Vocabulary((*SPECIAL_TOKENS, "dog", "cat", "red"), ("dog", "cat", "red"))
    for model, split in product(paths.MODELS, paths.SCORED_SPLITS):
        ids = list(CAPTIONS[split])
        records = [{"image_id": image_id, "caption": CAPTIONS[split][image_id]} for image_id in ids]
        write_text(paths.get_captions_path(model, split), json.dumps(records))
        step_zeros = np.zeros((len(ids), 1))
        concept_zeros = np.zeros((len(ids), 3 if model == "scst" else 0))
        predictions = Predictions(
            ids, vocabulary, step_zeros, np.equal(ids, 3), step_zeros, concept_zeros, concept_zeros
        )
        predictions.save(paths.get_predictions_path(model, split))


def run_stage(score_params):
    Path("params.yaml").write_text(f"score: {score_params}")
    return CliRunner().invoke(score.main, catch_exceptions=False)


def test_stage_writes_scores_and_diagnostics():
    result = run_stage("{meteor: false, instances: annotations}")
    references = [list(map(tokenize, image.captions)) for image in IMAGES[1:3]]
    captions = [tokenize(CAPTIONS["val"][image_id]) for image_id in (2, 3)]
    oracle_scores = compute_pycocoevalcap_scores(references, captions)
    expected = {name: round(corpus, 5) for name, (corpus, _) in oracle_scores.items()}
    scores = json.loads(paths.get_scores_path("scst", "val").read_text())
    assert scores.pop("references").startswith("crc32:")
    assert scores == expected | {"images": 2}
    assert json.loads(paths.get_scores_path("scst", "test").read_text()) == {}
    assert "test split has no references" in result.stderr

    diagnostics = json.loads(paths.DIAGNOSTICS.read_text())
    expected_diagnostics = {"cut": 0.5, "bad_endings": 0.5, "length": 3.5, "words_used": 4}
    expected_diagnostics |= {"distinct": 1, "copied": 0.5, "CHAIRs": 0.5, "CHAIRi": 0.5}
    assert diagnostics["xe_val"] == expected_diagnostics
    expected_concepts = {"concept_precision_at_10": 0.5, "concept_recall_at_10": 1}
    assert diagnostics["scst_val"] == expected_diagnostics | expected_concepts
    assert diagnostics["scst_test"].keys() == expected_diagnostics.keys() - {"CHAIRs", "CHAIRi"}


def test_meteor_failure_writes_no_metric_files(fake_java):
    fake_java("echo broken >&2; exit 1")
    result = run_stage("{meteor: true}")
    assert result.exit_code == 1
    assert "broken" in result.stderr
    assert not Path("metrics").exists()


def test_spice_failure_omits_spice_score(fake_java):
    fake_java("exit 1")
    assert "Skipping SPICE" in run_stage("{meteor: false, spice: true}").stderr
    assert "SPICE" not in json.loads(paths.get_scores_path("xe", "val").read_text())


@pytest.mark.parametrize("key", ["categories", "annotations"])
def test_empty_instances_file_is_rejected(key):
    content = INSTANCES | {"annotations": [], key: []}
    write_text(Path("annotations/instances_val.json"), json.dumps(content))
    result = run_stage("{meteor: false, instances: annotations}")
    assert result.exit_code == 1
    assert f"instances_val.json has no {key}" in result.stderr


def test_dvc_metrics_diff_lists_changed_references():
    from dvc.repo import Repo
    from dvc.utils.diff import diff

    path, outputs = str(paths.get_scores_path("xe", "val")), []
    with Repo.init(no_scm=True) as repo:
        for reference in ("A cat sits.", "A cat sleeps."):
            images = [*IMAGES[:2], CaptionedImage(3, "val", (reference,)), IMAGES[3]]
            write_captions(paths.REFERENCES, images)
            run_stage("{meteor: false}")
            outputs.append(repo.metrics.show(targets=[path])[""]["data"])
    assert "references" in diff(*outputs)[path]
