"""Atomic writes, cached digests, scratch directories and user-facing error messages."""

import errno
import hashlib
import os
import threading

import click
import pytest
import torch
from click.testing import CliRunner

from refinecap import digests
from refinecap.console import Command
from refinecap.errors import UserError
from refinecap.files import replace_atomically, require_disk_space
from refinecap.scratch import compute_scratch_key, lock_scratch_directory


@pytest.fixture(autouse=True)
def _project_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))


def capture_error_message(callback):
    result = CliRunner().invoke(Command("stage", callback=callback))
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit)
    return result.stderr


def test_enospc_preserves_previous_output_and_suggests_fix(tmp_path):
    (tmp_path / "model").write_text("old")

    def write_model():
        with replace_atomically(tmp_path / "model") as temporary_path:
            temporary_path.write_text("ne")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    message = capture_error_message(write_model)
    assert f"Not enough disk space to write {tmp_path / 'model'}. Free some" in message
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model", "old")]
    with pytest.raises(UserError, match="the features needs"):
        require_disk_space(tmp_path, 2**62, "the features")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: bytearray(2**60)])
def test_out_of_memory_error_suggests_smaller_batch(allocate):
    assert "lower xe.batch" in capture_error_message(allocate)


def test_unexpected_exception_propagates():
    def raise_error():
        raise RuntimeError("a bug")

    result = CliRunner().invoke(Command("stage", callback=raise_error))
    assert isinstance(result.exception, RuntimeError)


def test_digest_cache_detects_ctime_change_and_skips_unchanged_file(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_MIN_FILE_AGE_NS", 0)
    file = tmp_path / "image"
    file.write_bytes(b"one")
    digests.compute_cached_digests([file])
    original_stat = file.stat()
    while file.stat().st_ctime_ns == original_stat.st_ctime_ns:
        file.write_bytes(b"two")
        os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    expected = [hashlib.sha256(b"two").hexdigest()]
    assert digests.compute_cached_digests([file]) == expected
    monkeypatch.setattr(digests, "hash_file", None)
    assert digests.compute_cached_digests([file]) == expected


def abort_job(name):
    with pytest.raises(click.Abort), lock_scratch_directory("xe", name) as directory:
        (directory / "state").write_text(name)
        raise click.Abort


def test_scratch_directory_persists_per_key_and_stale_directories_are_pruned(tmp_path):
    for index in range(8):
        abort_job(f"job{index}")
    assert len(list(tmp_path.glob(".scratch/xe/*/"))) == 4
    with lock_scratch_directory("xe", "job7") as directory:
        assert (directory / "state").read_text() == "job7"
    assert not directory.exists()
    assert compute_scratch_key(["model"], 1) not in (
        compute_scratch_key(["model"], 2),
        compute_scratch_key(["text"], 1),
    )


def test_scratch_directory_lock_is_exclusive():
    directory_listings = []

    def run_second_job():
        with lock_scratch_directory("xe", "same") as directory:
            directory_listings.append(list(directory.iterdir()))

    with lock_scratch_directory("xe", "same") as directory:
        (directory / "state").touch()
        thread = threading.Thread(target=run_second_job)
        thread.start()
        thread.join(0.3)
        for index in range(5):
            abort_job(f"other{index}")
        assert not directory_listings and (directory / "state").exists()
    thread.join()
    assert directory_listings == [[]]
