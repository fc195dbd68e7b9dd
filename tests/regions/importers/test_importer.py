import base64
import random
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from refinecap.datasets.manifest import ImageFile
from refinecap.errors import UserError
from refinecap.params import ExtractParams
from refinecap.regions.extraction import create_import_job, run_job
from refinecap.regions.importers import feature_tsv
from refinecap.regions.importers.matching import match_feature_entries
from refinecap.regions.inputs import list_external_files
from refinecap.regions.store import FeatureStore
from tests.regions.conftest import FP32

REGION_COUNTS = {42: 5, 9: 2, 1000: 3}
IMAGES = [
    ImageFile(image_id, f"val2014/COCO_val2014_{image_id:012}.jpg", None)
    for image_id in (9, 1000, 42)
]


def generate_arrays(image_id):
    """Return deterministic features, boxes, confidences and classes for `image_id`."""
    generator, count = np.random.default_rng(image_id), REGION_COUNTS[image_id]
    arrays = (
        generator.random((count, 8)),
        generator.random((count, 4)) * 400,
        generator.random(count),
    )
    return *(array.astype(np.float32) for array in arrays), generator.integers(0, 6, count)


def encode_base64(array):
    return base64.b64encode(array.tobytes()).decode()


def format_bottom_up_row(image_id):
    features, boxes, _, _ = generate_arrays(image_id)
    return (
        f"{image_id}\t640\t480\t{len(boxes)}\t{encode_base64(boxes)}\t{encode_base64(features)}\r\n"
    )


def write_bottom_up():
    Path("f.tsv.0").write_text(format_bottom_up_row(42) + format_bottom_up_row(9))
    Path("f.tsv.1").write_text(format_bottom_up_row(9) + format_bottom_up_row(1000))
    return "f.tsv"


def write_lxmert():
    with Path("f.tsv").open("w") as file:
        for image_id, count in REGION_COUNTS.items():
            features, boxes, confidences, classes = map(encode_base64, generate_arrays(image_id))
            row = [f"COCO_val2014_{image_id:012}", 480, 640, *[classes, confidences] * 2, count]
            print(*row, boxes, features, sep="\t", file=file)
    return "f.tsv"


def write_meshed_memory():
    with h5py.File("f.hdf5", "w") as file:
        for image_id, count in REGION_COUNTS.items():
            features, boxes, confidences, classes = generate_arrays(image_id)
            scores = np.zeros((count, 7), np.float32)
            scores[:, 0], scores[range(count), classes + 1] = 1 - confidences, confidences
            for name, array in {"features": features, "boxes": boxes, "cls_prob": scores}.items():
                file[f"{image_id}_{name}"] = array
    return "f.hdf5"


def write_npz():
    for directory in ("bu_att", "bu_box"):
        Path(directory).mkdir()
    for image_id in REGION_COUNTS:
        features, boxes, _, _ = generate_arrays(image_id)
        np.savez_compressed(f"bu_att/{image_id}", **{"z" if image_id == 9 else "feat": features})
        np.save(f"bu_box/{image_id}", boxes)
    return "bu_att"


def import_features(file, images=IMAGES, max_regions=4):
    extract = ExtractParams(source="file", file=str(file), regions=max_regions)
    run_job(create_import_job(images, extract), Path("out/features.h5"), FP32)
    return FeatureStore(Path("out/features.h5"))


def assert_store_contents(store, by_confidence):
    assert store.ids == ["9", "1000", "42"]
    assert store.extractor["order"] == ("confidence" if by_confidence else "file")
    for image, regions in zip(IMAGES, store.read_rows(range(3)), strict=True):
        features, boxes, confidences, classes = generate_arrays(image.id)
        order = (np.argsort(-confidences) if by_confidence else np.arange(len(boxes)))[:4]
        assert np.array_equal(regions.features, features[order].astype(np.float16))
        assert np.array_equal(regions.boxes, boxes[order])
        assert regions.classes.tolist() == (
            classes[order].tolist() if by_confidence else [-1] * len(order)
        )


@pytest.mark.parametrize(
    "write_features", [write_bottom_up, write_lxmert, write_meshed_memory, write_npz]
)
def test_each_layout_imports_expected_arrays(write_features):
    file = write_features()
    store = import_features(file)
    assert_store_contents(
        store, by_confidence=write_features in (write_lxmert, write_meshed_memory)
    )
    assert store.sizes[0].tolist() == (
        [640, 480] if write_features in (write_bottom_up, write_lxmert) else [0, 0]
    )
    assert import_features(file, IMAGES[1:]).extractor == store.extractor
    with pytest.raises(UserError, match=r"no features for 1 of 4 images, such as 5 \(five.jpg\)"):
        import_features(file, [*IMAGES, ImageFile(5, "five.jpg", None)])


def test_published_lxmert_file_imports_expected_arrays(public_data_directory):
    file = public_data_directory / "bottom-up" / "train2014_obj36.tsv"
    image_paths = sorted((public_data_directory / "bottom-up" / "images").iterdir())
    store = import_features(
        file, [ImageFile(path.name, path.name, None) for path in image_paths], max_regions=36
    )
    rows = {line.split("\t")[0]: line.split("\t") for line in file.read_text().splitlines()}
    for path, regions in zip(image_paths, store.read_rows(range(10)), strict=True):
        confidences, boxes, features = (
            np.frombuffer(base64.b64decode(rows[path.stem][column]), np.float32).reshape(36, -1)
            for column in (4, 8, 9)
        )
        order = np.argsort(-confidences[:, 0], kind="stable")
        np.testing.assert_allclose(regions.features, features[order], rtol=2**-11, atol=1e-7)
        np.testing.assert_allclose(regions.boxes, boxes[order], atol=0.01)
        with Image.open(path) as image:
            assert regions.size == image.size
        assert (regions.boxes >= 0).all() and (regions.boxes <= regions.size * 2).all()


def test_external_files_include_all_shards_and_box_files():
    def list_file_names(file):
        return [path.name for path in list_external_files(ExtractParams(source="file", file=file))]

    assert (
        list_file_names(write_bottom_up())
        == list_file_names("f.tsv.0")
        == list_file_names(".")
        == ["f.tsv.0", "f.tsv.1"]
    )
    assert sorted(list_file_names(write_npz())) == sorted(
        f"{image_id}.{suffix}" for image_id in REGION_COUNTS for suffix in ("npy", "npz")
    )
    with pytest.raises(UserError, match=r"extract\.file is absent\.tsv"):
        list_file_names("absent.tsv")


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: "Features\n\n" + text.replace("\r\n", "\n\t\t\n"),
        lambda text: "image_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures\n" + text.rstrip(),
        lambda text: text.replace("\t", ";"),
        lambda text: "\n".join('"' + row.replace("\t", '","') + '"' for row in text.splitlines()),
        lambda text: "\n".join(
            "{}\t{}\t{}\t{}\tb'{}'\tb'{}'".format(*row.split()) for row in text.splitlines()
        ),
    ],
)
def test_tsv_dialects_import_identically(transform):
    Path("f.tsv").write_text(
        transform("".join(map(format_bottom_up_row, REGION_COUNTS))), encoding="utf-8"
    )
    assert_store_contents(import_features("f.tsv"), by_confidence=False)


def test_corrupt_tsv_is_rejected_or_imports_unchanged():
    original_bytes, generator = (
        "".join(map(format_bottom_up_row, REGION_COUNTS)).encode(),
        random.Random(0),
    )
    rejected_count = 0
    for trial in range(120):
        offset = generator.randrange(len(original_bytes))
        inserted_byte = generator.choice([b"\t", b"\n", b"\0", b"\xff", b"!", b"="])
        Path("f.tsv").write_bytes(
            original_bytes[:offset]
            + (inserted_byte + original_bytes[offset:] if trial % 2 else b"")
        )
        try:
            assert_store_contents(import_features("f.tsv"), by_confidence=False)
        except UserError as error:
            rejected_count += "f.tsv" in str(error)
    assert rejected_count > 100


def test_conflicting_or_invalid_features_are_reported_with_location(monkeypatch):
    Path("f.tsv").write_text(
        format_bottom_up_row(9) + format_bottom_up_row(42).replace("42\t", "9\t", 1)
    )
    with pytest.raises(UserError, match=r"9 has different features at .*line 1 and at .*line 2"):
        import_features("f.tsv", IMAGES[:1])
    monkeypatch.setattr(feature_tsv, "MAX_LINE_BYTES", 100)
    with pytest.raises(UserError, match="line 1 is longer than"):
        import_features("f.tsv")
    write_npz()
    for features, message in [
        (np.full((5, 8), 1e6), "65,504"),
        (np.ones((5, 9)), "width 9"),
        (np.ones((4, 8)), "does not match 4 regions"),
        (np.array([[{}]]), "allow_pickle"),
    ]:
        np.savez("bu_att/42", feat=features)
        with pytest.raises(UserError, match=rf"42\.npz.*{message}"):
            import_features("bu_att")
    Path("f.h5").write_text("<html>")
    with pytest.raises(UserError, match=r"f\.h5 as HDF5"):
        import_features("f.h5")


@pytest.mark.parametrize(
    "template", ["{id}", "{id:012}", "{stem}", "{stem}.jpg", "images\\{stem}.JPG"]
)
def test_entries_match_by_id_file_name_or_stem(template):
    generator = random.Random(template)
    images = [ImageFile(index, f"a/p.{generator.random()}.jpg", None) for index in range(50)]
    order = generator.sample(range(50), 50)
    names = [template.format(id=index, stem=Path(images[index].file).stem) for index in order]
    assert match_feature_entries(images, names, "f") == [
        [order.index(index)] for index in range(50)
    ]


def test_missing_or_ambiguous_entries_are_rejected():
    with pytest.raises(UserError, match="no features for 1 of 2"):
        match_feature_entries(
            [ImageFile(1, "2.jpg", None), ImageFile(2, "3.jpg", None)], ["2"], "f"
        )
    with pytest.raises(UserError, match="no features for 2 of 2"):
        match_feature_entries(
            [ImageFile(1, "a/x.jpg", None), ImageFile(2, "b/x.jpg", None)], ["x"], "f"
        )
    swapped_images = [ImageFile(1, "2.jpg", None), ImageFile(2, "1.jpg", None)]
    with pytest.raises(UserError, match="disagree"):
        match_feature_entries(swapped_images, ["1", "2"], "f")
    assert match_feature_entries(swapped_images, ["1.jpg", "2.jpg"], "f") == [[1], [0]]
