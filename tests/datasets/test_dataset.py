"""Annotation discovery, image resolution, and fatal validation problems."""

import json
import unicodedata

import pytest

from refinecap.errors import UserError
from tests.datasets.samples import (
    get_problem_keys,
    get_splits_by_id,
    load_dataset,
    make_captions,
    write_coco_dataset,
    write_coco_json,
    write_fake_images,
    write_kaggle_table,
    write_rows,
    write_text_file,
    write_token_file,
)


def write_table(root, names, existing_files):
    """Write `names` from line 2, followed by 8 valid rows to satisfy the minimum split sizes."""
    write_fake_images(root, [*existing_files, *make_captions(8)])
    rows = [(name, "A dog") for name in [*names, *make_captions(8)]]
    return write_rows(root / "a.csv", [("image", "caption"), *rows])


@pytest.mark.parametrize(
    ("annotated_path", "existing_file"),
    [
        ("a.jpg", "deep/er/a.jpg"),
        (".\\pics\\a.jpg", "pics/a.jpg"),
        ("Pics/A.JPG", "pics/a.jpg"),
        ("é.jpg", unicodedata.normalize("NFD", "é.jpg")),
        ("C:\\Users\\me\\pics\\a.jpg", "pics/a.jpg"),
        ("/old/machine/a.jpg", "a.jpg"),
        ("val2014/a.jpg", "images/a.jpg"),
        ("42", "pics/00042.png"),
    ],
)
def test_path_variants_resolve_to_existing_file(tmp_path, annotated_path, existing_file):
    dataset = load_dataset(write_table(tmp_path, [annotated_path], [existing_file]))
    assert not dataset.problems.has_fatal
    assert {image.file for image in dataset.images} == {existing_file, *make_captions(8)}


def test_entries_resolving_to_same_file_are_merged(tmp_path):
    dataset = load_dataset(write_table(tmp_path, ["x/a.jpg", "A.jpg"], ["x/a.jpg"]))
    assert (dataset.images[-1].file, len(dataset.captions[-1].captions)) == ("x/a.jpg", 2)


def test_ambiguous_file_name_is_fatal(tmp_path):
    dataset = load_dataset(write_table(tmp_path, ["a.jpg"], ["cats/a.jpg", "dogs/a.jpg"]))
    assert ("names that match multiple files", 2, True) in get_problem_keys(dataset)


@pytest.mark.parametrize("other_path", ["dogs/1.jpg", "1.jpg"])
def test_missing_image_does_not_resolve_to_another_entry_with_same_basename(tmp_path, other_path):
    dataset = load_dataset(write_table(tmp_path, ["cats/1.jpg", other_path], [other_path]))
    assert get_problem_keys(dataset) == {("missing images", 2, True)}


def test_paths_cannot_escape_image_directory(tmp_path):
    write_fake_images(tmp_path, ["a.jpg"])
    names = ["../a.jpg", str(tmp_path / "a.jpg"), "x/../../../gone.jpg", "..", "D:\\b.jpg"]
    dataset = load_dataset(write_table(tmp_path / "data", names, ["a.jpg"]), needs_images=False)
    assert {("images outside the image directory", n, True) for n in (2, 3)} <= get_problem_keys(
        dataset
    )
    for image in dataset.images:
        assert tmp_path / "data" in (dataset.image_directory / image.file).resolve().parents


def test_data_images_overrides_image_directory(tmp_path):
    write_fake_images(tmp_path / "pics", make_captions(8))
    write_kaggle_table(
        tmp_path / "text", {f"../pics/{name}": texts for name, texts in make_captions(8).items()}
    )
    dataset = load_dataset(tmp_path / "text", images=str(tmp_path / "pics"))
    assert not dataset.problems.items
    assert [image.file for image in dataset.images] == list(make_captions(8))


def test_symlinks_are_followed_and_unrelated_files_are_skipped(tmp_path):
    write_fake_images(tmp_path / "store", make_captions(8))
    root = tmp_path / "data"
    write_kaggle_table(root, make_captions(8))
    (root / "images").symlink_to(tmp_path / "store")
    (root / "images/up").symlink_to(tmp_path)
    write_fake_images(root, ["__MACOSX/p0.jpg", ".cache/p0.jpg", "._captions.txt", "run/dvc.yaml"])
    write_fake_images(root, ["run/stages/p0.jpg", "annotations/instances_val2017.json"])
    write_text_file(root / "train_obj36.tsv", "p0\t640\t480\t" + "QUJD" * 10**5)
    (root / "notes.txt").write_bytes(b"caf\xe9")
    dataset = load_dataset(root)
    assert {image.file for image in dataset.images} == {
        f"images/{name}" for name in make_captions(8)
    }
    assert get_problem_keys(dataset) == {("files with no captions", "", False)}


def test_split_directories_may_reuse_file_names(tmp_path):
    for directory in ("train", "validation", "test"):
        write_fake_images(tmp_path / directory, make_captions(3))
        records = [{"file_name": name, "caption": f"In {directory}"} for name in make_captions(3)]
        write_text_file(
            tmp_path / directory / "metadata.jsonl", "\n".join(map(json.dumps, records))
        )
    dataset = load_dataset(tmp_path)
    assert not dataset.generated_splits and not dataset.problems.items
    assert len(get_splits_by_id(dataset)) == 9
    for image, captioned in zip(dataset.images, dataset.captions, strict=True):
        directory = image.file.split("/")[0]
        assert captioned.captions == (f"In {directory}",) and directory.startswith(captioned.split)
    (tmp_path / "train/p0.jpg").unlink()
    assert get_problem_keys(load_dataset(tmp_path)) == {("missing images", 1, True)}


def test_coco_layout_keeps_test_split_without_references(tmp_path):
    for n, split in enumerate(("train", "val", "test")):
        captions = {f"{split}{name}": texts for name, texts in make_captions(9).items()}
        write_fake_images(tmp_path / f"{split}2017", captions)
        name = f"captions_{split}2017.json" if n < 2 else "image_info_test2017.json"
        captions = captions if n < 2 else dict.fromkeys(captions, ())
        write_coco_json(tmp_path / "annotations" / name, captions, first_id=100 * n)
    dataset = load_dataset(tmp_path)
    assert not dataset.generated_splits and not dataset.problems.has_fatal
    test_captions = {
        image.id: image.captions for image in dataset.captions if image.split == "test"
    }
    assert test_captions == dict.fromkeys(range(200, 209), ())
    val_only = load_dataset(tmp_path / "annotations/captions_val2017.json")
    assert {image.file for image in val_only.images} == {
        f"val2017/val{name}" for name in make_captions(9)
    }
    assert set(get_splits_by_id(val_only).values()) == {"train", "val", "test"}
    sibling_files = [p.file.name for p in val_only.problems.items if "other splits" in p.kind.name]
    assert sibling_files == ["captions_train2017.json"]


EXPECTED_SPLITS = {
    name: ("train", "val", "test")[n % 3] for n, name in enumerate(make_captions(12))
}


def test_split_is_inferred_from_resolved_directory(tmp_path):
    write_fake_images(tmp_path, [f"{split}/{name}" for name, split in EXPECTED_SPLITS.items()])
    write_kaggle_table(tmp_path, make_captions(12))
    assert get_splits_by_id(load_dataset(tmp_path)) == EXPECTED_SPLITS


@pytest.mark.parametrize(
    ("root", "list_template", "suffix"),
    [
        ("captions.txt", "Flickr_8k.{}Images.txt", ".jpg"),
        (".", "{}.txt", ".jpg"),
        (".", "splits/{}.txt", ""),
    ],
)
def test_split_lists_assign_splits(tmp_path, root, list_template, suffix):
    write_fake_images(tmp_path, make_captions(12))
    write_kaggle_table(tmp_path, make_captions(12))
    for split in ("train", "val", "test"):
        names = (name for name, expected in EXPECTED_SPLITS.items() if expected == split)
        write_text_file(
            tmp_path / list_template.format(split), "\n".join(names).replace(".jpg", suffix)
        )
    dataset = load_dataset(tmp_path / root)
    assert get_splits_by_id(dataset) == EXPECTED_SPLITS and not dataset.problems.items


def test_colliding_ids_fall_back_to_file_names(tmp_path):
    for split in ("train", "val"):
        write_coco_json(
            tmp_path / f"{split}.json", {split + n: c for n, c in make_captions(5).items()}
        )
    dataset = load_dataset(tmp_path, needs_images=False)
    assert [image.id for image in dataset.images] == [image.file for image in dataset.images]


def test_conflicting_annotation_files_raise_error(tmp_path):
    write_fake_images(tmp_path, make_captions(8))
    write_coco_dataset(tmp_path, make_captions(8))
    write_kaggle_table(tmp_path, make_captions(8))
    assert len(load_dataset(tmp_path).images) == 8
    write_kaggle_table(tmp_path, make_captions(8) | {"p3.jpg": ["Another"]})
    with pytest.raises(UserError, match=r"p3\.jpg does not have the same.*Set data\.root"):
        load_dataset(tmp_path)


def test_token_file_takes_precedence_over_kaggle_table(tmp_path):
    write_fake_images(tmp_path, make_captions(7))
    write_token_file(tmp_path, make_captions(8))
    write_kaggle_table(tmp_path, make_captions(3))
    for n, name in enumerate(("train", "dev", "test")):
        write_text_file(
            tmp_path / f"Flickr_8k.{name}Images.txt", f"p{2 * n}.jpg\r\np{2 * n + 1}.jpg\r\n"
        )
    dataset = load_dataset(tmp_path)
    assert list(get_splits_by_id(dataset).values()) == [
        "train",
        "train",
        "val",
        "val",
        "test",
        "test",
    ]
    assert not dataset.problems.has_fatal
    assert "in none of the dataset's three splits (2)" in dataset.problems.format_report(1)


def test_missing_images_are_fatal_only_above_one_percent(tmp_path):
    write_fake_images(tmp_path, make_captions(100))
    write_kaggle_table(tmp_path, make_captions(101))
    dataset = load_dataset(tmp_path)
    assert (len(dataset.images), dataset.problems.has_fatal) == (100, False)
    assert "p100.jpg" in dataset.problems.format_report(1)
    write_kaggle_table(tmp_path, make_captions(102))
    assert load_dataset(tmp_path).problems.has_fatal


def test_all_problems_are_reported_with_line_numbers(tmp_path):
    write_fake_images(tmp_path, ["a.jpg", "b.jpg", "spare.jpg"])
    text = "image,caption,split\na.jpg,A dog,train\n\na.jpg,A pup,test\n,Whose,\nb.jpg,,\n"
    write_text_file(tmp_path / "a.csv", text + "gone.jpg,A cat,val\n")
    assert get_problem_keys(load_dataset(tmp_path)) >= {
        ("images listed in two splits", 4, True),
        ("malformed entries", 5, True),
        ("empty captions", 6, False),
        ("images with no captions", 6, False),
        ("missing images", 7, True),
        ("image files not in the annotations", "", False),
    }


def test_real_datasets_load_with_expected_split_sizes(public_data_directory):
    for name, sizes in (("flickr8k", (6000, 1000, 1000)), ("coco-photos", (46, 50, 4))):
        dataset = load_dataset(public_data_directory / name)
        images, captions = dataset.count_by_split()
        assert not dataset.problems.has_fatal
        assert (images["train"], images["val"], images["test"]) == sizes
        assert captions.total() == 5 * sum(sizes)
