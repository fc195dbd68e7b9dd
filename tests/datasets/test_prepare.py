"""End-to-end tests of the prepare stage and `refinecap check`."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml
from click.testing import CliRunner
from PIL import Image

from refinecap.commands.check import check
from refinecap.datasets.fingerprints import read_training_fingerprints
from refinecap.datasets.leakage import Leakage, read_leakage
from refinecap.datasets.manifest import read_captions, read_images
from refinecap.project.creation import create_project
from stages import paths, prepare
from tests.datasets.samples import (
    make_captions,
    make_photo,
    write_kaggle_table,
    write_rows,
    write_text_file,
)


@pytest.fixture(autouse=True)
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    write_kaggle_table(Path("dataset"), make_captions(30))
    for n, name in enumerate(make_captions(30)):
        Image.new("L", (n + 1, 8)).save(f"dataset/{name}")


def run_prepare(**sections):
    params = {"data": {"root": "dataset"}, "score": {"meteor": False}} | sections
    write_text_file(Path("params.yaml"), yaml.safe_dump(params))
    return CliRunner().invoke(prepare.main)


def read_outputs():
    return {path: path.read_bytes() for path in Path("data").rglob("*.json")}


def test_prepare_writes_manifest_and_generates_splits():
    result = run_prepare()
    assert result.exit_code == 0 and "assigned by a seeded hash" in result.stderr
    image_list, captions = read_images(paths.IMAGES), read_captions(paths.REFERENCES)
    assert [image.id for image in image_list.images] == [image.id for image in captions]
    assert {image.id: list(image.captions) for image in captions} == make_captions(30)
    assert (
        image_list.images[0].digest
        == hashlib.sha256(Path("dataset/p0.jpg").read_bytes()).hexdigest()
    )
    assert not image_list.is_demo


def test_image_list_changes_only_with_image_content():
    run_prepare()
    before = read_outputs()
    write_kaggle_table(Path("dataset"), dict(reversed(make_captions(30).items())))
    shutil.copytree("dataset", "moved")
    run_prepare(data={"root": str(Path("moved").absolute())})
    assert read_outputs() == before
    write_kaggle_table(Path("dataset"), make_captions(30) | {"p1.jpg": ["Edited"]})
    run_prepare(data={"root": "dataset", "seed": 5})
    assert {path for path, content in read_outputs().items() if content != before[path]} == {
        paths.REFERENCES,
        paths.FINGERPRINTS,
    }
    Image.new("L", (99, 8)).save("dataset/p1.jpg")
    run_prepare()
    assert read_outputs()[paths.IMAGES] != before[paths.IMAGES]


def test_prepare_generates_demo_dataset():
    assert run_prepare(data={"demo_scenes": 20}).exit_code == 0
    image_list = read_images(paths.IMAGES)
    assert image_list.is_demo and len(image_list.images) == 20


@pytest.mark.parametrize(
    ("stage", "section", "parameter"),
    [
        ("extract", {"source": "file", "file": "input.tsv"}, "extract.file"),
        ("score", {"instances": "input.tsv", "meteor": False}, "score.instances"),
    ],
)
def test_external_inputs_are_required_and_hashed(stage, section, parameter):
    result = run_prepare(**{stage: section})
    assert result.exit_code == 1 and parameter in result.stderr and not read_outputs()
    write_text_file(Path("input.tsv"), "one")
    run_prepare(**{stage: section})
    before = read_outputs()
    write_text_file(Path("input.tsv"), "two")
    run_prepare(**{stage: section})
    changed = {path for path, content in read_outputs().items() if content != before[path]}
    assert changed == {paths.get_external_inputs_path(stage)}


def test_imported_features_do_not_require_image_files():
    for path in Path("dataset").glob("*.jpg"):
        path.unlink()
    assert "missing images (30)" in run_prepare().stderr and not read_outputs()
    write_text_file(Path("input.tsv"), "features")
    assert run_prepare(extract={"source": "file", "file": "input.tsv"}).exit_code == 0
    assert {image.digest for image in read_images(paths.IMAGES).images} == {None}


def test_missing_dependencies_fail_before_writing_outputs(monkeypatch):
    assert "text.pipeline" in run_prepare(text={"pipeline": "xx_core_news_none"}).stderr
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr("sys.prefix", "nowhere")
    result = run_prepare(score={"meteor": True})
    assert result.exit_code == 1 and "Java" in result.stderr and not read_outputs()


def test_check_matches_prepare_and_writes_no_files():
    statistics = json.loads(CliRunner().invoke(check, ["dataset", "--json", "--seed", "3"]).stdout)
    assert [path.name for path in Path().iterdir()] == ["dataset"]
    run_prepare(data={"root": "dataset", "seed": 3})
    splits = [image.split for image in read_captions(paths.REFERENCES)]
    assert statistics["splits"] == {split: splits.count(split) for split in splits}
    assert (statistics["images"], statistics["captions"]) == (
        30,
        sum(map(len, make_captions(30).values())),
    )
    with_params = CliRunner().invoke(check, ["dataset", "--json", "--params", "params.yaml"])
    assert json.loads(with_params.stdout)["captions_by_split"] == statistics["captions_by_split"]


def test_check_defaults_match_new_project_params():
    create_project(Path("new"), Path("dataset"))
    with_params = CliRunner().invoke(check, ["dataset", "--params", "new/params.yaml"])
    assert with_params.exit_code == 0
    assert CliRunner().invoke(check, ["dataset"]).stdout == with_params.stdout


def test_check_computes_word_statistics():
    captions = ["A dog runs.", "A dog.", "A cat", "A dog on a mat", "A dog", "A dog"]
    splits = ["train", "train", "val", "val", "test", "test"]
    rows = [(f"p{n}.jpg", *row) for n, row in enumerate(zip(captions, splits, strict=True))]
    write_rows(Path("dataset/captions.txt"), [("image", "caption", "split"), *rows, rows[-1]])
    arguments = ["dataset", "--json", "--min-count", "2", "--max-words", "3"]
    statistics = json.loads(CliRunner().invoke(check, arguments).stdout)
    assert statistics["vocabulary"] == 2
    assert statistics["unknown"] == {"words": 4 / 18, "captions": 3 / 7}
    assert statistics["cut"] == {"words": 2 / 18, "captions": 1 / 7}
    assert statistics["duplicates"] == {"images": 0, "captions": 1}


def test_check_reports_missing_and_unreadable_images():
    Path("dataset/p0.jpg").unlink()
    write_text_file(Path("dataset/p1.jpg"), "<html>Not found</html>")
    result = CliRunner().invoke(check, ["dataset"])
    assert result.exit_code == 1
    assert "captions.txt, line 2: p0.jpg" in result.stdout
    assert "p1.jpg: unrecognized image format" in result.stdout


def read_splits():
    return {image.id: image.split for image in read_captions(paths.REFERENCES)}


def write_photos(count, **options):
    write_kaggle_table(Path("dataset"), make_captions(count))
    for n in range(count):
        make_photo(n).save(f"dataset/p{n}.jpg", **options)


def write_split_column(split_by_name):
    rows = [(name, "A dog", split) for name, split in split_by_name.items()]
    write_rows(Path("dataset/captions.txt"), [("image", "caption", "split"), *rows])


def write_model_header(**header):
    metadata = {"refinecap": json.dumps(header)}
    safetensors.numpy.save_file({"weight": np.zeros(1)}, "model.safetensors", metadata)
    return {"start_from": "model.safetensors"}


def test_dataset_without_duplicates_is_split_by_file_digest():
    write_photos(100)
    run_prepare(data={"root": "dataset", "val_share": 0.1, "test_share": 0.1})
    for name, split in read_splits().items():
        digest = hashlib.sha256(Path("dataset", name).read_bytes()).hexdigest()
        fraction = int(hashlib.sha256(f"0 {digest}".encode()).hexdigest(), 16) / 2**256
        assert split == ("test" if fraction < 0.1 else "val" if fraction >= 0.9 else "train")


def test_resized_and_recompressed_copies_share_a_split():
    write_kaggle_table(Path("dataset"), make_captions(120))
    for n in range(40):
        make_photo(n).save(f"dataset/p{n}.jpg", quality=95)
        make_photo(n).reduce(2).save(f"dataset/p{n + 40}.jpg")
        make_photo(n).save(f"dataset/p{n + 80}.jpg", quality=40)
    assert "duplicate images within a split (80)" in run_prepare().stderr
    assert len({(int(name[1:-4]) % 40, split) for name, split in read_splits().items()}) == 40


def test_leakage_across_predefined_splits_is_counted_by_prepare_and_check():
    write_photos(30)
    write_split_column({f"p{n}.jpg": ("train", "val", "test")[n // 10] for n in range(30)})
    for copy_index, original_index in ((10, 0), (20, 1), (21, 11), (22, 23)):
        make_photo(original_index).reduce(2).save(f"dataset/p{copy_index}.jpg")
    assert "test images with a duplicate in train or val: 2" in run_prepare().stderr
    assert read_leakage(paths.LEAKAGE).duplicates == {"val": 1, "test": 2}
    statistics = json.loads(CliRunner().invoke(check, ["dataset", "--json"]).stdout)
    assert statistics["leakage"]["duplicates"] == {"val": 1, "test": 2}


@pytest.mark.parametrize("has_files", [True, False])
def test_pretrained_images_stay_out_of_generated_splits(has_files):
    write_photos(60)
    sections = {}
    if not has_files:
        for path in Path("dataset").glob("*.jpg"):
            path.unlink()
        sections = {"extract": {"source": "file", "file": "dataset/captions.txt"}}
    run_prepare(**sections)
    trained_names = [name for name, split in read_splits().items() if split == "train"]
    sections["xe"] = write_model_header(
        training_images=read_training_fingerprints(paths.FINGERPRINTS)
    )
    if has_files:
        write_photos(60, comment="edited metadata")
    assert run_prepare(data={"root": "dataset", "test_share": 0.4}, **sections).exit_code == 0
    splits = read_splits()
    assert {splits[name] for name in trained_names} == {"train"}
    assert set(splits.values()) == {"train", "val", "test"}

    write_split_column(splits | dict.fromkeys(trained_names[:3], "test"))
    run_prepare(**sections)
    assert read_leakage(paths.LEAKAGE).pretrained == {"val": 0, "test": 3}

    write_split_column(dict.fromkeys(trained_names, "train"))
    assert "set xe.start_from to null" in run_prepare(**sections).stderr


def test_new_photos_do_not_match_pretrained_images_by_name():
    run_prepare()
    xe = write_model_header(training_images=read_training_fingerprints(paths.FINGERPRINTS))
    write_photos(30)
    run_prepare()
    expected_splits = read_splits()
    assert run_prepare(xe=xe).exit_code == 0 and read_splits() == expected_splits


def test_start_from_is_required_validated_and_hashed():
    assert "xe.start_from" in run_prepare(xe={"start_from": "missing"}).stderr
    assert "as a model file" in run_prepare(xe={"start_from": "dataset/p0.jpg"}).stderr
    assert "fingerprint 'p'" in run_prepare(xe=write_model_header(training_images=["p"])).stderr
    run_prepare(xe=write_model_header(epoch=1))
    before = read_outputs()
    run_prepare(xe=write_model_header(epoch=2))
    changed = {path for path, content in read_outputs().items() if content != before[path]}
    assert changed == {paths.get_external_inputs_path("xe")}


def test_version_1_model_has_unknown_leakage():
    model_path = Path(__file__).parents[1] / "samples/model-paper-v1.safetensors"
    result = run_prepare(xe={"start_from": str(model_path)})
    assert result.exit_code == 0 and "does not list its training images" in result.stderr
    assert read_leakage(paths.LEAKAGE) == Leakage({"val": 0, "test": 0}, None)


def test_sequence_markers_do_not_reach_the_manifest():
    run_prepare()
    expected = read_outputs()
    captions = {n: [f"<start> {c} <end>" for c in texts] for n, texts in make_captions(30).items()}
    write_kaggle_table(Path("dataset"), captions)
    run_prepare()
    assert read_outputs() == expected


def test_check_takes_max_words_from_data_and_reports_truncation():
    write_kaggle_table(Path("dataset"), {name: ["dog " * 60] for name in make_captions(30)})
    write_text_file(Path("params.yaml"), "text: {max_words: null}")
    arguments = ["dataset", "--params", "params.yaml"]
    output = CliRunner().invoke(check, arguments).stdout
    assert "0.00% of captions (text.max_words 61, from the data)" in output
    assert "No problems." in output
    output = CliRunner().invoke(check, [*arguments, "--max-words", "20"]).stdout
    assert "100% of captions have over 20 words" in output


def test_check_escapes_control_characters_in_file_names():
    Path("dataset/captions.txt").rename("dataset/\x1b]0;title\x07.csv")
    output = CliRunner().invoke(check, ["dataset"], color=True).stdout
    assert "\\x1b]0;title" in output and "\x1b" not in output


def test_check_names_the_pipeline_that_it_selects():
    Path("german.csv").write_text(
        "image,caption\n" + "".join(f"{n}.jpg,Ein Hund läuft auf der Wiese.\n" for n in range(30))
    )
    output = CliRunner().invoke(check, ["german.csv", "--no-images"]).stdout
    assert "spaCy pipeline blank:de" in output
