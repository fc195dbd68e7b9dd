"""Measure the run time and peak memory of the stages on large generated data.

From the checkout: ./run python -m scripts.scale_test stages (or streaming)
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import yaml
from PIL import Image

from benchmarks.workload import Workload
from refinecap.datasets.manifest import CaptionedImage, write_captions
from refinecap.files import write_text
from refinecap.hardware import Hardware
from stages import paths
from tests.pipeline.projects import STAGES

CHECKOUT = Path(__file__).resolve().parents[1]
CPU = Hardware(torch.device("cpu"), torch.float32)
# A child inherits its parent's peak RSS, so each stage is launched from a minimal wrapper process.
_PEAK_RSS_SCRIPT = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=2);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("stages")
@click.option("--images", "image_count", default=80_000, show_default=True)
def measure_stages(image_count: int) -> None:
    """Run the Flickr8k preset for one epoch per phase, with small images and a small backbone."""
    with tempfile.TemporaryDirectory(prefix="refinecap-scale-") as temporary_directory:
        directory = Path(temporary_directory)
        _write_dataset(directory / "dataset", image_count)
        _write_params(
            directory,
            data={"root": "dataset", "val_share": 0.125, "test_share": 0.125},
            extract={"backbone": "resnet18.a1_in1k", "image_size": 64, "regions": 14},
            scst={"epochs": 1},
        )
        for stage in STAGES:
            _run_stage(stage, directory)


@main.command("streaming")
@click.option("--cap", "limit_mb", default=1500, show_default=True, help="Peak RSS limit in MB.")
def measure_streaming(limit_mb: int) -> None:
    """Run one XE epoch with the paper's region shape, on a feature file four times --cap."""
    with tempfile.TemporaryDirectory(prefix="refinecap-scale-") as temporary_directory:
        directory = Path(temporary_directory)
        workload = Workload("paper", CPU, directory, (4 * limit_mb * 10**6 // (50 * 2048 * 2), 100))
        workload.corpus.save(directory / paths.CORPUS)
        workload.vocabulary.save(directory / paths.VOCABULARY)
        images = map(
            CaptionedImage,
            workload.corpus.ids,
            workload.corpus.splits,
            map(tuple, workload.texts),
            strict=False,
        )
        write_captions(directory / paths.REFERENCES, list(images))
        write_text(directory / paths.get_external_inputs_path("xe"), "{}")
        size_bytes = workload.store.path.rename(directory / paths.FEATURES).stat().st_size
        _write_params(directory, runtime={"device": "cpu"})
        click.echo(f"The feature file has {size_bytes / 1e6:,.0f} MB.")
        if _run_stage("xe", directory) > limit_mb:
            raise click.ClickException(f"Peak RSS exceeds --cap ({limit_mb:,} MB).")


def _write_dataset(directory: Path, image_count: int) -> None:
    (directory / "images").mkdir(parents=True)
    generator = np.random.default_rng(0)
    for index in range(image_count):
        pixels = generator.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / "images" / f"{index}.png", compress_level=0)
    captions = Workload("small", CPU, directory, (image_count, 0)).texts
    rows = [
        f"{index}.png,{caption}\n"
        for index, references in enumerate(captions)
        for caption in references
    ]
    write_text(directory / "captions.csv", "".join(["image,caption\n", *rows]))


def _write_params(directory: Path, **overrides: dict[str, Any]) -> None:
    params = yaml.safe_load((CHECKOUT / "presets" / "flickr8k.yaml").read_bytes())
    for section, values in (overrides | {"xe": {"epochs": 1}}).items():
        params[section] |= values
    write_text(directory / "params.yaml", yaml.safe_dump(params))


def _run_stage(stage: str, directory: Path) -> float:
    """Return the peak RSS of the stage's largest process in MB, including mapped files."""
    command = [sys.executable, "-c", _PEAK_RSS_SCRIPT, sys.executable, "-m", f"stages.{stage}"]
    start_time = time.monotonic()
    max_rss = subprocess.check_output(
        command, cwd=directory, env=os.environ | {"PYTHONPATH": str(CHECKOUT)}
    )
    peak_rss_mb = int(max_rss) * (1 if sys.platform == "darwin" else 1024) / 1e6
    click.echo(f"{stage:<8} {time.monotonic() - start_time:7.1f} s {peak_rss_mb:8,.0f} MB")
    return peak_rss_mb


if __name__ == "__main__":
    main()
