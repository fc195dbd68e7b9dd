"""Checksums of array files."""

import numpy as np
import pytest

from refinecap.errors import UserError
from refinecap.formats import Format

TEST_FORMAT = Format("test", 1, lambda path: f"Regenerate {path.name}.")
CONTENT = {"words": ["dog", "é"], "settings": {"heads": 4, "dropout": 0.1, "sizes": (1, 2)}}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "arrays"
    TEST_FORMAT.write_arrays(path, {"weight": np.arange(6, dtype="f4").reshape(2, 3)}, CONTENT)
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"dog", b"dig"), (b'heads\\": 4', b'heads\\": 2'), (b"[2,3]", b"[3,2]"), (b"F32", b"I32")],
)
def test_changed_word_setting_shape_or_dtype_is_detected(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(UserError, match=r"checksum mismatch in its header\. Regenerate arrays\."):
        TEST_FORMAT.read_arrays(path)


def test_no_bit_flip_changes_the_result_silently(path):
    content = path.read_bytes()
    expected_arrays, expected_header = TEST_FORMAT.read_arrays(path)
    for offset in range(len(content)):
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << offset % 8
        path.write_bytes(corrupt_content)
        try:
            arrays, header = TEST_FORMAT.read_arrays(path)
        except UserError:
            continue
        np.testing.assert_array_equal(arrays["weight"], expected_arrays["weight"], strict=True)
        assert {key: header[key] for key in expected_header} == expected_header
