import subprocess
import sys
import unicodedata

import pytest

from refinecap.datasets.image_ids import (
    fold_case,
    get_basename,
    group_by_key,
    index_unique_keys,
    normalize_name,
    strip_image_suffix,
)


@pytest.mark.parametrize("name", ["val/A.jpg", "\ufeff .\\val\\A.jpg ", "val//x/../A.jpg"])
def test_path_variants_normalize_to_same_posix_path(name):
    assert normalize_name(name) == "val/A.jpg"
    assert get_basename(normalize_name(name)) == "A.jpg"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.JPG", "a"), ("a.b.png", "a.b"), ("42.0", "42.0"), ("a.jpg.1", "a.jpg.1"), ("jpg", "jpg")],
)
def test_only_image_suffixes_are_stripped(name, expected):
    assert strip_image_suffix(name) == expected


def test_fold_case_ignores_case_and_unicode_normalization_form():
    assert fold_case(unicodedata.normalize("NFD", "CAFÉ.JPG")) == fold_case("café.jpg")


def test_group_by_key_preserves_input_order():
    groups = group_by_key(["dogs/1.jpg", "2.jpg", "cats/1.jpg"], get_basename)
    assert groups == {"1.jpg": ["dogs/1.jpg", "cats/1.jpg"], "2.jpg": ["2.jpg"]}


def test_index_unique_keys_omits_duplicate_keys():
    assert index_unique_keys(["a", "b", "a", "c"]) == {"b": 1, "c": 3}


def test_module_does_not_import_numpy_or_pillow():
    script = "import sys, refinecap.datasets.image_ids; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "PIL"}.intersection(modules)
