import io
import os
import pickle
import random
import time
from collections import Counter, OrderedDict
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

from refinecap.errors import UserError
from refinecap.regions.pickles import load_pickle
from refinecap.regions.weights import download_from_hub, read_weights

ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3).T


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("value", [ARRAY, torch.tensor(ARRAY)])
def test_pickled_arrays_are_read(protocol, value):
    content = {"model": OrderedDict(w=value), "__author__": "zoo", "iteration": np.int64(3)}
    Path("w.pkl").write_bytes(pickle.dumps(content, protocol))
    assert np.array_equal(read_weights(Path("w.pkl"))["w"], ARRAY)


def test_pytorch_and_safetensors_files_are_read():
    tensors = {"module.w": torch.tensor(ARRAY).contiguous()}
    torch.save({"model": tensors, "iteration": 9}, "w.pth")
    safetensors.torch.save_file(tensors, "w.safetensors")
    for name in ("w.pth", "w.safetensors"):
        assert np.array_equal(read_weights(Path(name))["w"], ARRAY)


def save_legacy_checkpoint(path):
    base = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    tensors = OrderedDict(
        base=base,
        view=base[1:, ::2].T,
        parameter=torch.nn.Parameter(base + 1),
        half=base.half(),
        bfloat=base.bfloat16(),
        mask=base > 0,
        count=torch.tensor(7),
        empty=torch.zeros(0, 3),
    )
    content = {"model": tensors, "scheduler": {"milestones": Counter([9])}}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return tensors


def test_legacy_checkpoint_round_trips_dtypes_and_views():
    expected = save_legacy_checkpoint("legacy.pth")
    torch.testing.assert_close(read_weights(Path("legacy.pth")), expected, atol=0, rtol=0)


def test_legacy_checkpoint_truncated_at_any_offset_is_rejected():
    path = Path("legacy.pth")
    save_legacy_checkpoint(path)
    data = path.read_bytes()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(UserError, match="Cannot read legacy"):
            read_weights(path)


@pytest.mark.parametrize("value", [MkdirOnUnpickle(), np.array([{}])])
def test_non_numeric_pickle_is_rejected_without_execution(value):
    Path("w.pkl").write_bytes(pickle.dumps({"model": {"w": value}}))
    torch.save({"model": {"w": value}}, "w.pth")
    torch.save({"model": {"w": value}}, "legacy.pth", _use_new_zipfile_serialization=False)
    for name in ("w.pkl", "w.pth", "legacy.pth"):
        with pytest.raises(UserError, match=f"Cannot read {name}"):
            read_weights(Path(name))
    assert not Path("executed").exists()


@pytest.mark.parametrize("name", ["w.pkl", "w.pth", "w.safetensors"])
def test_html_or_truncated_file_error_includes_path(name):
    Path(name).write_text("\n<!DOCTYPE html><title>404</title>")
    with pytest.raises(UserError, match=f"{name} contains HTML"):
        read_weights(Path(name))
    data = pickle.dumps({"model": {"w": ARRAY}})
    for length in [0, *random.Random(0).sample(range(len(data)), 20)]:
        Path(name).write_bytes(data[:length])
        with pytest.raises(UserError, match=f"Cannot read {name}"):
            read_weights(Path(name))


def test_legacy_checkpoint_with_metadata_and_tensor_attributes_is_read():
    tensor, parameter = torch.arange(3.0), torch.nn.Parameter(torch.ones(2))
    tensor.note = parameter.note = "state"
    tensors = {"tensor": tensor, "parameter": parameter, "complex": torch.tensor([1 + 2j])}
    metadata = [torch.Size([2]), torch.device("cpu"), torch.float16, {1}, bytearray(b"a"), 1j]
    content = {"model": tensors | {"v1": Version1Tensor()}, "metadata": metadata}
    torch.save(content, "legacy.pth", _use_new_zipfile_serialization=False)
    expected = tensors | {"v1": torch.tensor([1.0, 2.0])}
    torch.testing.assert_close(read_weights(Path("legacy.pth")), expected, atol=0, rtol=0)


class Version1Tensor:
    def __reduce__(self):
        _, arguments = torch.arange(3.0)[1:].__reduce_ex__(2)
        return torch._utils._rebuild_tensor, arguments[:4]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "array", [ARRAY.astype(">f4"), np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)]
)
def test_byte_order_and_axis_order_are_preserved(protocol, array):
    Path("w.pkl").write_bytes(pickle.dumps({"w": array}, protocol))
    assert np.array_equal(read_weights(Path("w.pkl"))["w"], array)


def test_dtype_flags_in_the_file_are_ignored():
    data = pickle.dumps(ARRAY, 2)
    flags_field = b"J\xff\xff\xff\xffK\x00t"
    assert data.count(flags_field) == 1
    array = load_pickle(io.BytesIO(data.replace(flags_field, flags_field[:-2] + b"\x01t"))).array
    assert array.dtype.flags == ARRAY.dtype.flags
    assert np.array_equal(array, ARRAY)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve repository a/b on the loopback interface. Yields each file's HTTP status."""
    status_by_name = {"w.safetensors": 200, "w.bin": 200}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            self.send_response(status := status_by_name.get(name, 404))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            if status != 503:
                self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", sha1(name.encode()).hexdigest())
            self.send_header("Content-Length", "1")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"w")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        download = partial(
            huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # the client's retry backoff
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield status_by_name
        server.shutdown()


def test_server_error_does_not_select_the_next_file(hub):
    download_from_hub("a/b", ["w.bin"])
    hub["w.safetensors"] = 503
    with pytest.raises(UserError, match=r"w\.safetensors from huggingface\.co/a/b"):
        download_from_hub("a/b", ["w.safetensors", "w.bin"])
    hub["w.safetensors"] = 200
    assert download_from_hub("a/b", ["w.safetensors", "w.bin"]).name == "w.safetensors"


def test_404_selects_the_next_file_and_is_cached(hub):
    hub["w.safetensors"] = 404
    assert download_from_hub("a/b", ["w.safetensors", "w.bin"]).name == "w.bin"
    hub.update(dict.fromkeys(hub, 503))
    assert download_from_hub("a/b", ["w.safetensors", "w.bin"]).name == "w.bin"
