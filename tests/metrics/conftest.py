import json
import os
from collections import defaultdict

import pytest


@pytest.fixture
def fake_java(tmp_path, monkeypatch):
    """A function that installs a shell script as the first `java` executable on PATH."""

    def install_script(script: str) -> None:
        java_path = tmp_path / "bin" / "java"
        java_path.parent.mkdir(exist_ok=True)
        java_path.write_text(f"#!/bin/sh\n{script}\n")
        java_path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{java_path.parent}{os.pathsep}{os.environ['PATH']}")

    return install_script


@pytest.fixture(scope="session")
def coco_captions(public_data_directory):
    """References of COCO's Karpathy test split and three systems' captions, in one image order."""
    data_directory = public_data_directory / "coco-test"
    references = defaultdict(list)
    for annotation in json.loads((data_directory / "references.json").read_bytes())["annotations"]:
        references[annotation["image_id"]].append(annotation["caption"])
    captions_by_source = {"references": list(references.values())}
    for system in ("puret", "sampled-1", "sampled-2"):
        records = json.loads((data_directory / f"{system}.json").read_bytes())
        caption_by_id = {record["image_id"]: record["caption"] for record in records}
        captions_by_source[system] = [caption_by_id[image_id] for image_id in references]
    return captions_by_source
