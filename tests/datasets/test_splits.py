import random
from collections import Counter
from pathlib import Path

import pytest

from refinecap.datasets.readers.annotations import AnnotationEntry
from refinecap.datasets.splits import assign_splits
from refinecap.params import DataParams
from tests.datasets.samples import (
    get_problem_keys,
    load_dataset,
    make_captions,
    write_fake_images,
    write_kaggle_table,
    write_rows,
)


def assign_test_splits(content_keys, predefined=None, **data):
    entries = [
        AnnotationEntry(f"{n}", Path(), n, (predefined or {}).get(n))
        for n in range(len(content_keys))
    ]
    assign_splits(
        entries, dict(zip(entries, map(str, content_keys), strict=True)), DataParams(**data)
    )
    return [entry.split for entry in entries]


def test_split_sizes_follow_shares_and_assignment_depends_on_seed():
    splits = assign_test_splits(range(5000), val_share=0.2, test_share=0.05)
    sizes = Counter(splits)
    assert sizes["val"] == pytest.approx(1000, abs=90)
    assert sizes["test"] == pytest.approx(250, abs=50)
    assert splits != assign_test_splits(range(5000), val_share=0.2, test_share=0.05, seed=1)
    assert [s == "test" for s in splits] == [
        s == "test" for s in assign_test_splits(range(5000), test_share=0.05)
    ]


def test_adding_images_preserves_existing_assignments():
    for seed in range(10):
        assert assign_test_splits(range(400), seed=seed)[:100] == assign_test_splits(
            range(100), seed=seed
        )


@pytest.mark.parametrize("share", [0.01, 0.1, 0.49])
def test_small_dataset_has_at_least_two_images_per_split(share):
    for image_count in range(6, 40):
        sizes = Counter(
            assign_test_splits(
                range(image_count), seed=image_count, val_share=share, test_share=share
            )
        )
        assert len(sizes) == 3 and min(sizes.values()) >= 2


def test_duplicates_share_a_split_and_held_out_splits_are_preserved():
    for seed in range(60):
        rng = random.Random(seed)
        content_keys = [rng.randrange(40) for _ in range(80)]
        split_names = rng.choice(
            [[], ["train"], ["train", "val"], ["train", "test"], ["val", "test"]]
        )
        split_by_key = {key: rng.choice([*split_names, None]) for key in content_keys}
        predefined = {n: split_by_key[i] for n, i in enumerate(content_keys) if rng.random() < 0.7}
        splits = assign_test_splits(content_keys, predefined, seed=seed)
        assert len(set(zip(content_keys, splits, strict=True))) == len(set(content_keys))
        assert all(
            splits[n] == split for n, split in predefined.items() if split in ("val", "test")
        )
        assert set(splits) == {"train", "val", "test"}


def test_duplicates_are_detected_by_digest_with_imported_features(tmp_path):
    for n in range(60):
        (tmp_path / f"p{n}.jpg").write_text(str(n % 30))
    write_kaggle_table(tmp_path, make_captions(60))
    dataset = load_dataset(tmp_path)
    pairs = {(i.digest, c.split) for i, c in zip(dataset.images, dataset.captions, strict=True)}
    assert len(pairs) == dataset.duplicate_count == 30
    imported = load_dataset(tmp_path, needs_images=False)
    assert imported.captions == dataset.captions
    assert {image.digest for image in imported.images} == {None}


def write_split_table(root, splits):
    write_fake_images(root, make_captions(len(splits)))
    rows = [(f"p{n}.jpg", "A dog", split) for n, split in enumerate(splits)]
    return write_rows(root / "a.csv", [("image", "caption", "split"), *rows])


def test_leakage_across_predefined_splits_is_reported(tmp_path):
    path = write_split_table(tmp_path, ["train", "val", "test"] * 2)
    (tmp_path / "p5.jpg").write_bytes((tmp_path / "p0.jpg").read_bytes())
    assert get_problem_keys(load_dataset(path)) == {
        ("duplicate images across predefined splits", 7, False)
    }


@pytest.mark.parametrize("splits", [["train", "test"] * 3 + ["val"], [""] * 5])
def test_single_image_split_is_fatal(tmp_path, splits):
    assert ("too few images", "", True) in get_problem_keys(
        load_dataset(write_split_table(tmp_path, splits))
    )


@pytest.mark.parametrize(
    "expected_splits",
    [
        {"train/metadata.csv": "train", "dev/metadata.csv": "val", "eval/metadata.csv": "test"},
        {"a/metadata.csv": "train", "val_2/metadata.csv": "val", "my-eval/metadata.csv": "test"},
        {"train.csv": "train", "val_eval.csv": "val", "eval.csv": "test", "test.csv": "test"},
        {"eval/train/a.csv": "train", "eval/val/a.csv": "val", "evaluation/a.csv": "test"},
    ],
)
def test_hugging_face_split_names_are_recognized(tmp_path, expected_splits):
    split_by_name = {}
    for index, (file, split) in enumerate(expected_splits.items()):
        names = [f"{index}-{n}.jpg" for n in range(3)]
        write_fake_images((tmp_path / file).parent, names)
        write_rows(tmp_path / file, [("file_name", "text"), *((name, "A dog") for name in names)])
        split_by_name |= dict.fromkeys(names, split)
    assert {image.id: image.split for image in load_dataset(tmp_path).captions} == split_by_name
