# ruff: noqa: E501
import json
import random
from pathlib import Path

import pytest

from refinecap.datasets.manifest import CaptionedImage, write_captions
from refinecap.datasets.readers import annotations
from refinecap.datasets.references import read_references
from refinecap.errors import UserError
from refinecap.metrics.inputs.results import read_results
from tests.datasets import samples
from tests.datasets.samples import (
    WRITERS,
    load_dataset,
    make_captions,
    write_fake_images,
    write_rows,
    write_text_file,
)

EDGE_CASE_TOKENS = [
    *("a", "dog", "t-shirt", "man's", "3.5", "café", "猫", "🐕", "#1", "[x]", "NA", "=1+1"),
    *(",", ";", "a,b", '"', '"stop"', "'", "\\", "\\n", "\u2028", "\x85", "  ", "sign.jpg"),
]
EXPECTED_CAPTIONS = {"a.jpg": ["A dog, running.", "A dog"], "b.jpg": ['A "stop" sign']}


def read_captions_by_name(path: Path) -> dict[str, list[str]]:
    return {entry.file.split("/")[-1]: entry.captions for entry in read_references(path)}


@pytest.mark.parametrize("writer", WRITERS)
def test_special_characters_round_trip(tmp_path, writer):
    for seed in range(12):
        rng, root = random.Random(seed), tmp_path / str(seed)
        captions = {
            f"{rng.choice(['p', 'my photo ', 'é'])}{n}.{rng.choice(['jpg', 'PNG'])}": [
                " ".join(["A", *rng.choices(EDGE_CASE_TOKENS, k=rng.randint(1, 6)), "end"])
                for _ in range(rng.randint(1, 7))
            ]
            for n in range(8)
        }
        write_fake_images(root / "images", captions)
        writer(root, captions)
        dataset = load_dataset(root)
        assert not dataset.problems.items
        assert {
            i.file: c.captions for i, c in zip(dataset.images, dataset.captions, strict=True)
        } == {
            f"images/{name}": tuple(" ".join(c.split()) for c in texts)
            for name, texts in captions.items()
        }


@pytest.mark.parametrize("writer", WRITERS)
def test_corrupt_file_parses_or_raises_user_error(tmp_path, writer):
    write_fake_images(tmp_path / "images", make_captions(7))
    writer(tmp_path, make_captions(7))
    path = min(p for p in tmp_path.rglob("*.*") if p.suffix != ".jpg")
    original, rng = path.read_bytes(), random.Random(0)
    insertions = [
        b"",
        b'"',
        b",",
        b"\t",
        b"|",
        b"\n",
        b"\0",
        b"\xff",
        b"[",
        b"{}",
        b"../",
        b"\\ud800",
    ]
    for _ in range(80):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            offset = rng.randrange(len(data) + 1)
            data[offset : offset + rng.choice([0, 1, 5, 40, 10**6])] = rng.choice(insertions)
        path.write_bytes(data)
        try:
            dataset = load_dataset(tmp_path)
            dataset.problems.raise_if_fatal()
        except UserError as error:
            assert str(tmp_path) in str(error)
        else:
            assert all(c.split() and c.encode() for i in dataset.captions for c in i.captions)
            assert all((tmp_path / image.file).is_file() for image in dataset.images)


@pytest.mark.parametrize(
    "writer",
    [samples.write_coco_dataset, samples.write_karpathy_json, samples.write_metadata_jsonl],
)
def test_wrong_json_types_parse_or_raise_user_error(tmp_path, writer):
    writer(tmp_path, make_captions(7))
    path = next(tmp_path.rglob("*.json*"))
    lines, rng = path.read_text().splitlines(), random.Random(0)
    values = [None, True, 1.5, float("nan"), -1, "", ".", "..", "/", "\ud800", [], [[]], {}, [{}]]

    def corrupt_value(item):
        if rng.random() < 0.03:
            return rng.choice(values)
        if isinstance(item, dict):
            return {key: corrupt_value(value) for key, value in item.items()}
        return list(map(corrupt_value, item)) if isinstance(item, list) else item

    for _ in range(150):
        write_text_file(
            path, "\n".join(json.dumps(corrupt_value(json.loads(line))) for line in lines)
        )
        try:
            dataset = load_dataset(path, needs_images=False)
            dataset.problems.raise_if_fatal()
        except UserError as error:
            assert path.name in str(error)
        else:
            assert len({str(image.id).encode() for image in dataset.images}) == len(dataset.images)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffImage;CAPTION\r\n\r\na.jpg;A dog, running.\r\n;\r\na.jpg;A dog\rb.jpg;A "stop" sign',
        'sep=,\nPhotos, 2024\nimage, text\na.jpg, "A dog, running." \na.jpg,A dog\nb.jpg,A "stop" sign',
        'image,caption\na.jpg,A dog, running.\n# more\nimage,caption\na.jpg,A dog,\nb.jpg,A "stop" sign',
        'caption,file,split\n"A dog,\nrunning.",a.jpg,val\nA\0dog,a.jpg,Val\n"A ""stop"" sign",b.jpg,',
        'a.jpg\tA dog, running.\na.jpg\t\x1b[32mA dog\x1b[0m\nb.jpg\tA "stop" sign\n',
        'Nr;Bild;Beschreibung\n1;a.jpg;A dog, running.\n2;a.jpg;A dog\n3;b.jpg;A "stop" sign\n',
        "image,text\na.jpg,\"['A dog, running.'\n 'A dog']\"\nb.jpg,['A \"stop\" sign']\n",
        'image_name|comment_number|comment\na.jpg|0|A dog, running.\na.jpg| 1   A dog\nb.jpg|0|A "stop" sign',
        'My captions\na.jpg#0 A dog, running.\n\na.jpg#1\tA dog\nb.jpg#0;"A ""stop"" sign";\n',
    ],
)
def test_table_dialects_parse_to_same_captions(tmp_path, text):
    assert (
        read_captions_by_name(write_text_file(tmp_path / "captions.txt", text)) == EXPECTED_CAPTIONS
    )


def test_unclosed_quote_does_not_consume_next_row(tmp_path):
    path = write_text_file(
        tmp_path / "a.csv", 'image,caption\na.jpg,"A dog\nb.jpg,A cat\nc.jpg,Of 12"\n'
    )
    assert read_captions_by_name(path) == {
        "a.jpg": ['"A dog'],
        "b.jpg": ["A cat"],
        "c.jpg": ['Of 12"'],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption,description\na.jpg,A dog,A pet\n", "data.caption_columns"),
        ("image,english,german\na.jpg,A dog,Ein Hund\n", "data.caption_columns"),
        ("image,label\na.jpg,dog\n", "data.caption_columns"),
        ("before,after,caption\na.jpg,b.jpg,A dog\n", "data.image_column"),
        ("image,caption\na.jpg,1,000 dogs\n", "line 2: expected 2 cells, got 3"),
        ("image,caption,split\na.jpg,A dog,trian\n", "line 2: 'trian'"),
        ("a.jpg#0\tA dog\tchecked\n", "line 1: a token file has two columns"),
    ],
)
def test_ambiguous_or_malformed_table_raises_specific_error(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_references(write_text_file(tmp_path / "a.csv", text))


def test_column_parameters_override_detection(tmp_path):
    rows = [(name, f"x{name}", "A dog", "Ein Hund") for name in make_captions(9)]
    path = write_rows(tmp_path / "a.csv", [("before", "after", "en", "de"), *rows])
    dataset = load_dataset(path, needs_images=False, image_column="After", caption_columns=["de"])
    assert (dataset.captions[0].id, dataset.captions[0].captions) == ("xp0.jpg", ("Ein Hund",))


@pytest.mark.parametrize(
    ("name", "text", "encoding", "line"),
    [
        ("a.csv", "image,caption\na.jpg,Un café\n", "cp1252", 2),
        ("a.txt", "image\tcaption\na.jpg\tA dog\n", "utf-16", 1),
        ("a.json", '[\n{"image": "a.jpg",\n"caption": "Un café"}]', "cp1252", 3),
    ],
)
def test_non_utf8_file_error_reports_line(tmp_path, name, text, encoding, line):
    (tmp_path / name).write_bytes(text.encode(encoding))
    for reader, path in ((read_references, tmp_path), (read_results, tmp_path / name)):
        with pytest.raises(UserError, match=rf"{name}, line {line}: invalid UTF-8\. Save"):
            reader(path)


def test_spreadsheet_in_directory_is_reported_as_unsupported(tmp_path):
    write_text_file(tmp_path / "captions.xlsx", "PK")
    with pytest.raises(UserError, match=r"captions\.xlsx: extract it, or export it as CSV"):
        read_references(tmp_path)


@pytest.mark.parametrize(
    ("cell", "captions"),
    [
        ("NA", []),
        ("#N/A", []),
        ("['A cat', nan, None]", ["A cat"]),
        ("('A cat', 'A pet')", ["A cat", "A pet"]),
        ('("A cat")', ['("A cat")']),
        ("None of the cats", ["None of the cats"]),
    ],
)
def test_null_markers_and_list_reprs_are_parsed(tmp_path, cell, captions):
    rows = [("image", "caption1", "caption2"), ("a.jpg", "A dog", cell)]
    assert read_captions_by_name(write_rows(tmp_path / "a.csv", rows)) == {
        "a.jpg": ["A dog", *captions]
    }


def test_empty_or_per_row_ids_keep_captions_grouped_by_image(tmp_path):
    text = "image_id,image,caption\n7,a.jpg,A dog\n,a.jpg,A pet\n8,b.jpg,A cat\n9,b.jpg,A tabby\n"
    captions = {
        entry.id: entry.captions
        for entry in read_references(write_text_file(tmp_path / "a.csv", text))
    }
    assert captions == {7: ["A dog", "A pet"], "b.jpg": ["A cat", "A tabby"]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "image_id,caption\n1,\x1b[32mA dog\x1b[0m\n2,\n"),
        ("a.json", json.dumps({1: "\x1b[32mA dog\x1b[0m\0", 2: ""})),
    ],
)
def test_results_keep_empty_captions_and_strip_control_characters(tmp_path, name, text):
    assert read_results(write_text_file(tmp_path / name, text)).captions == [
        ("1", "A dog"),
        ("2", ""),
    ]


def test_coco_reader_drops_flagged_captions_and_normalizes_whitespace(tmp_path):
    records = [
        {"image_id": 7, "caption": "A dog\nruns.\r\n", "is_rejected": False},
        {"image_id": "7", "caption": "."},
        {"image_id": 7, "caption": "Spam", "is_rejected": True},
        {"image_id": 7, "caption": "Quality issues", "is_precanned": True},
    ]
    content = {"images": [{"id": 7, "file_name": "a.jpg"}], "annotations": records}
    [image] = read_references(write_text_file(tmp_path / "a.json", json.dumps(content)))
    assert (image.id, image.split, image.captions) == (7, None, ["A dog runs.", "."])


def test_karpathy_reader_uses_cocoid_filepath_and_restval(tmp_path):
    image = {"filepath": "val2014", "filename": "a.jpg", "imgid": 0, "cocoid": 42}
    image |= {"split": "restval", "sentences": [{"raw": "A Dog.", "tokens": ["a", "dog"]}]}
    [entry] = read_references(write_text_file(tmp_path / "a.json", json.dumps({"images": [image]})))
    assert (entry.id, entry.file, entry.split) == (42, "val2014/a.jpg", "train")
    assert entry.captions == ["A Dog."]


def test_manifest_loads_as_references(tmp_path):
    images = [CaptionedImage(3, "val", ("A dog",)), CaptionedImage("x/a.jpg", "test", ())]
    write_captions(tmp_path / "captions.json", images)
    entries = read_references(tmp_path / "captions.json")
    assert [CaptionedImage(e.id, e.split, tuple(e.captions)) for e in entries] == images


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    rows = [("image", "caption"), ("a.jpg", "x" * 10_000), *[("b.jpg", "A dog")] * 1000]
    assert len(read_references(write_rows(tmp_path / "a.csv", rows))) == 2
    write_rows(tmp_path / "a.csv", [*rows, ("b.jpg", "A dog"), ("c.jpg", "x" * 200_000)])
    with pytest.raises(
        UserError, match=r"(?s)line 1004: c.jpg has a caption of 200,0.*b.jpg has 1,001"
    ):
        read_references(tmp_path / "a.csv")
    monkeypatch.setattr(annotations, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UserError, match="limit for an annotation file"):
        read_references(tmp_path / "a.csv")
    with pytest.raises(UserError, match="cannot be read"):
        monkeypatch.undo()
        read_references(write_text_file(tmp_path / "deep.json", "[" * 10**6))


@pytest.fixture(scope="module")
def flickr8k_captions(public_data_directory):
    lines = (public_data_directory / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    captions = {}
    for name, *words in map(str.split, lines):
        captions.setdefault(name.split("#")[0], []).append(" ".join(words))
    del captions["2258277193_586949ec62.jpg.1"]
    return captions


@pytest.mark.parametrize("writer", WRITERS)
def test_flickr8k_round_trips_in_every_format(tmp_path, flickr8k_captions, writer):
    if writer is samples.write_sidecar_files:
        write_fake_images(tmp_path / "images", flickr8k_captions)
    writer(tmp_path, flickr8k_captions)
    assert read_captions_by_name(tmp_path) == flickr8k_captions


def test_karpathy_test_split_has_expected_counts(public_data_directory):
    entries = read_references(public_data_directory / "coco-test/references.json")
    assert (len(entries), sum(len(entry.captions) for entry in entries)) == (5000, 25_010)
    assert entries[0].id == 391895
