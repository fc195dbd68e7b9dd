"""Lock file repair, checked against DVC's own parser and schema."""

import pytest
from dvc.schema import COMPILED_LOCKFILE_SCHEMA
from dvc.utils.serialize import parse_yaml
from filelock import FileLock

from refinecap.project.recovery import repair_lock_files

LOCK_FILE = """\
schema: '2.0'
stages:
  train:
    cmd: python train.py
    deps:
    - path: données
      hash: md5
      md5: 1e5c8f0a9b7d4c3e2f1a0b9c8d7e6f5a.dir
      size: 120
      nfiles: 2
    params:
      params.yaml:
        seed: 0
    outs:
    - path: model
      hash: md5
      md5: 0123456789abcdef0123456789abcdef
      size: 12
"""


@pytest.fixture
def lock_path(tmp_path):
    (tmp_path / ".dvc/tmp").mkdir(parents=True)
    return tmp_path / "dvc.lock"


def validate_with_dvc(lock_path):
    COMPILED_LOCKFILE_SCHEMA(parse_yaml(lock_path.read_text("utf-8"), lock_path))


@pytest.mark.parametrize(
    "content",
    [
        LOCK_FILE,
        LOCK_FILE.rstrip(),
        LOCK_FILE.replace("\n", "\r\n"),
        LOCK_FILE + "      isexec: true\n",
        LOCK_FILE + "# a comment\n",
        LOCK_FILE + "  notify:\n    cmd: echo\n",
        LOCK_FILE + "  notify:\n    cmd: echo\n    params:\n      params.yaml:\n        seed: 0\n",
        LOCK_FILE + "datasets:\n- name: photos\n",
        "schema: '2.0'\nstages: {}\n",
    ],
)
def test_valid_lock_file_is_unchanged_and_not_locked(lock_path, tmp_path, content):
    lock_path.write_bytes(content.encode())
    validate_with_dvc(lock_path)
    assert repair_lock_files(tmp_path) == []
    assert lock_path.read_bytes() == content.encode()
    assert not any((tmp_path / ".dvc/tmp").iterdir())  # so it works in a read-only project


@pytest.mark.parametrize(
    "content",
    [
        LOCK_FILE + "<<<<<<< HEAD\n  a:\n    cmd: a\n=======\n>>>>>>> other\n",
        LOCK_FILE.replace("    cmd:", "   [cmd:"),
    ],
)
def test_merge_conflict_or_manual_edit_is_unchanged(lock_path, tmp_path, content):
    lock_path.write_bytes(content.encode())
    assert repair_lock_files(tmp_path) == []


def test_lock_file_truncated_at_any_offset_is_repaired(lock_path, tmp_path):
    content = (LOCK_FILE + LOCK_FILE.partition("stages:\n")[2].replace("train", "test")).encode()
    for size in range(0, len(content), 3):
        lock_path.write_bytes(content[:size])
        repair_lock_files(tmp_path)
        if size >= len(LOCK_FILE.encode()):
            assert lock_path.read_text("utf-8").startswith(LOCK_FILE)
        if lock_path.exists():
            assert content.startswith(lock_path.read_bytes())
            validate_with_dvc(lock_path)


def test_repair_is_skipped_while_dvc_holds_its_lock(lock_path, tmp_path):
    lock_path.write_text("schema: '2")
    with FileLock(tmp_path / ".dvc/tmp/lock"):
        assert repair_lock_files(tmp_path) == []
    assert lock_path.read_text() == "schema: '2"
