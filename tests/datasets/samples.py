"""Fixture datasets, and a writer for each annotation format."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from refinecap.datasets.dataset import Dataset, read_dataset
from refinecap.digests import hash_file
from refinecap.params import DataParams

Captions = dict[str, list[str]]


def write_text_file(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_fake_images(directory: Path, names: Iterable[str]) -> None:
    """Write distinct placeholder bytes; `load_dataset` does not decode images."""
    for name in names:
        write_text_file(directory / name, f"{directory.name}/{name}")


def make_photo(seed: int) -> Image.Image:
    """Return smooth colour noise, whose low frequencies dominate as a photo's do."""
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(pixels).resize((160, 120), Image.Resampling.BICUBIC)


def make_captions(image_count: int) -> Captions:
    return {
        f"p{n}.jpg": [f"Photo {n}, take {k}." for k in range(n % 7 + 1)] for n in range(image_count)
    }


def load_dataset(root: Path, needs_images: bool = True, **data: object) -> Dataset:
    params = DataParams(root=str(root), **data)
    return read_dataset(
        params,
        lambda paths: list(map(hash_file, paths)),
        needs_images,
        lambda paths, _: [""] * len(paths),
    )


def get_splits_by_id(dataset: Dataset) -> dict[object, str]:
    return {image.id: image.split for image in dataset.captions}


def get_problem_keys(dataset: Dataset) -> set[tuple[str, object, bool]]:
    return {(p.kind.name, p.location, p.kind.is_fatal) for p in dataset.problems.items}


def write_rows(path: Path, rows: Iterable[Iterable[object]], **dialect: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_coco_json(path: Path, captions: Captions, first_id: int = 1) -> Path:
    ids = {name: first_id + n for n, name in enumerate(captions)}
    content = {
        "images": [{"id": ids[name], "file_name": name} for name in captions],
        "annotations": [{"image_id": ids[n], "caption": c} for n in captions for c in captions[n]],
    }
    return write_text_file(path, json.dumps(content))


def write_coco_dataset(root: Path, captions: Captions) -> None:
    write_coco_json(root / "annotations/captions.json", captions)


def write_karpathy_json(root: Path, captions: Captions) -> None:
    images = [
        {"filename": name, "imgid": n, "sentences": [{"raw": c, "tokens": ["x"]} for c in texts]}
        for n, (name, texts) in enumerate(captions.items())
    ]
    write_text_file(root / "dataset_flickr8k.json", json.dumps({"images": images}))


def write_token_file(root: Path, captions: Captions) -> None:
    lines = (f"{name}#{k}\t{c}\r\n" for name in captions for k, c in enumerate(captions[name]))
    write_text_file(root / "Flickr8k.token.txt", "".join(lines))


def write_kaggle_table(root: Path, captions: Captions) -> None:
    rows = [(name, caption) for name in captions for caption in captions[name]]
    write_rows(root / "captions.txt", [("image", "caption"), *rows])


def write_flickr30k_table(root: Path, captions: Captions) -> None:
    lines = (f"{name}| {k}| {c}\n" for name in captions for k, c in enumerate(captions[name]))
    write_text_file(root / "results.csv", "image_name| comment_number| comment\n" + "".join(lines))


def write_metadata_jsonl(root: Path, captions: Captions) -> None:
    records = ({"file_name": name, "text": texts} for name, texts in captions.items())
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    write_text_file(root / "images/metadata.jsonl", "".join(lines))


def write_pandas_table(root: Path, captions: Captions) -> None:
    rows = [(n, name, texts) for n, (name, texts) in enumerate(captions.items())]
    write_rows(root / "images/metadata.csv", [("", "file_name", "text"), *rows])


def write_wide_table(root: Path, captions: Captions) -> None:
    header = ["Photo", *(f"Caption {k + 1}" for k in range(max(map(len, captions.values()))))]
    rows = [[f"images\\{name}", *texts] for name, texts in captions.items()]
    write_rows(root / "mine.tsv", [header, *rows], delimiter="\t")


def write_sidecar_files(root: Path, captions: Captions) -> None:
    for name, texts in captions.items():
        write_text_file((root / "images" / name).with_suffix(".txt"), "\n".join(texts))


WRITERS = (
    write_coco_dataset,
    write_karpathy_json,
    write_token_file,
    write_kaggle_table,
    write_flickr30k_table,
    write_metadata_jsonl,
    write_pandas_table,
    write_wide_table,
    write_sidecar_files,
)
