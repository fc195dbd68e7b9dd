"""Kill `dvc repro` repeatedly, and check that its outputs match an uninterrupted run bit for bit.

From the checkout: ./run python -m scripts.kill_test --kills 50
"""

import random
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import click

from tests.pipeline.kills import run_repro
from tests.pipeline.projects import SCENE_COUNT, STAGES, TINY_PARAMS, Project, copy_checkout

START_MARKERS = {stage: f"Running stage '{stage}'" for stage in STAGES}
# Imports take most of a short stage's time, so the main loops are separate kill windows.
PROGRESS_MARKERS = {"extract": "extracting", "xe": "xe 1/", "scst": "scst 1/"}
RESUME_MARKER = "Resuming"


@click.command(help=__doc__)
@click.option("--kills", "kill_count", type=click.IntRange(1), default=50, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--full", is_flag=True, help="Use params.yaml instead of a tiny configuration.")
def main(kill_count: int, seed: int, full: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="refinecap-kills-") as temporary_directory:
        directory, rng = Path(temporary_directory), random.Random(seed)
        overrides = {} if full else TINY_PARAMS | {"data.demo_scenes": SCENE_COUNT}
        origin = copy_checkout(directory / "origin", overrides | {"runtime.save_seconds": 0})
        baseline = origin.clone_repository(directory / "baseline")
        kill_windows = _measure_kill_windows(baseline)

        experiment = origin.clone_repository(directory / "experiment")
        experiment.run_command("dvc", "exp", "run", "--temp", "--name", "rerun")
        experiment.run_command("dvc", "exp", "apply", "rerun")
        _require_identical_outputs(experiment, baseline, "dvc exp run --temp")

        stage_kills: Counter[str] = Counter()
        resumed_count = repaired_count = 0
        while (remaining_count := kill_count - stage_kills.total()) > 0:
            name = f"killed-{stage_kills.total()}-{rng.getrandbits(32)}"
            project = origin.clone_repository(directory / name)
            markers = rng.sample(list(kill_windows), min(remaining_count, len(kill_windows)))
            results = [
                run_repro(project, marker, rng.uniform(0, seconds))
                for marker, seconds in kill_windows.items()
                if marker in markers
            ]
            results.append(run_repro(project))
            stage_kills.update(result.last_stage for result in results if result.was_killed)
            resumed_count += sum(RESUME_MARKER in result.log for result in results)
            repaired_count += sum(len(result.repaired_files) for result in results)
            _require_identical_outputs(project, baseline, f"after {stage_kills.total()} kills")
    click.echo("Kills: " + ", ".join(f"{stage} {stage_kills[stage]}" for stage in STAGES))
    click.echo(f"Runs resumed mid-stage: {resumed_count}. Lock files repaired: {repaired_count}.")


def _measure_kill_windows(project: Project) -> dict[str, float]:
    """Run uninterrupted. Return the seconds from each log marker until the next stage starts.

    The windows include DVC's own writes between stages.
    """
    markers = [*START_MARKERS.values(), *PROGRESS_MARKERS.values()]
    marker_times = run_repro(project, timed_markers=markers).marker_times
    marker_times["end"] = time.monotonic()
    return {
        marker: marker_times[end_marker] - marker_times[marker]
        for stage, (start_marker, end_marker) in zip(
            STAGES, pairwise([*START_MARKERS.values(), "end"]), strict=True
        )
        for marker in (start_marker, PROGRESS_MARKERS.get(stage))
        if marker in marker_times
    }


def _require_identical_outputs(project: Project, baseline: Project, label: str) -> None:
    actual, expected = project.hash_outputs(), baseline.hash_outputs()
    if mismatches := sorted({file for file, _ in actual.items() ^ expected.items()}):
        raise click.ClickException(f"{label}: outputs differ: {', '.join(mismatches)}")
    click.echo(f"{label}: all {len(actual)} outputs are identical to the uninterrupted run's.")


if __name__ == "__main__":
    main()
