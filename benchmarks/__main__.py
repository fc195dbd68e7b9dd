import json
import platform
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.timing import Implementation, Timing, time_in_subprocess
from benchmarks.workload import SizePreset, Workload
from refinecap.console import Command, log_message
from refinecap.errors import UserError
from refinecap.hardware import Hardware, select_hardware
from refinecap.params import RuntimeParams


@dataclass(frozen=True)
class Benchmark:
    unit: str
    refinecap: Implementation
    baselines: tuple[Implementation, ...] = ()
    """Each is timed, and the fastest is reported."""
    image_counts_by_size: tuple[tuple[int, int], tuple[int, int]] | None = None
    """(training, validation) image counts for the paper and small sizes. None for defaults."""


def _list_bart_variants(name: str, job_factory: str) -> tuple[Implementation, ...]:
    return tuple(
        Implementation(f"{name} ({a})", job_factory, {"attention": a}) for a in ("sdpa", "eager")
    )


def _build_refinecap_implementation(job_factory: str, **options: Any) -> Implementation:
    return Implementation("RefineCap", job_factory, options)


_FULL_IMAGE_COUNTS = (113_287, 5000), (6000, 1000)  # COCO and Flickr8k
BENCHMARKS = {
    "xe": Benchmark(
        "ms/step",
        _build_refinecap_implementation("refinecap_jobs.build_xe_job"),
        _list_bart_variants("transformers", "bart.build_xe_job"),
    ),
    "scst": Benchmark(
        "ms/step",
        _build_refinecap_implementation("refinecap_jobs.build_scst_job"),
        _list_bart_variants("transformers + sacreeos", "bart.build_scst_job"),
    ),
    "beam": Benchmark(
        "images/s",
        _build_refinecap_implementation("refinecap_jobs.build_beam_job"),
        _list_bart_variants("transformers", "bart.build_beam_job"),
    ),
    "reward": Benchmark(
        "ms/batch",
        _build_refinecap_implementation("refinecap_jobs.build_reward_job"),
        (Implementation("sacreeos", "scorers.build_reward_job"),),
        _FULL_IMAGE_COUNTS,
    ),
    "score": Benchmark(
        "images/s",
        _build_refinecap_implementation("refinecap_jobs.build_score_job"),
        (Implementation("pycocoevalcap", "scorers.build_score_job"),),
        ((0, 5000), (0, 500)),
    ),
    "extract": Benchmark(
        "images/s",
        _build_refinecap_implementation("extract.build_extract_job"),
        (Implementation("detectron2", "extract.build_baseline_extract_job"),),
    ),
    "xe-epoch": Benchmark(
        "s/epoch",
        _build_refinecap_implementation("refinecap_jobs.build_xe_job", include_validation=True),
        image_counts_by_size=_FULL_IMAGE_COUNTS,
    ),
    "scst-epoch": Benchmark(
        "s/epoch",
        _build_refinecap_implementation("refinecap_jobs.build_scst_job", include_validation=True),
        image_counts_by_size=_FULL_IMAGE_COUNTS,
    ),
}


@click.command(cls=Command)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--size", "sizes", multiple=True, type=click.Choice(["paper", "small"]))
@click.option(
    "--runs", "run_count", default=3, type=click.IntRange(1), help="Timed runs, after a warm-up."
)
@click.option("--head", type=click.Choice(["paper", "evidence"]), default="paper")
@click.option("--encoder", default="transformer", help="Or the name of an extension.")
@click.option("--alone", "skip_baselines", is_flag=True, help="Skip the baselines.")
@click.option("--precision", type=click.Choice(["auto", "fp32"]), default="auto")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def main(
    names: tuple[str, ...],
    sizes: tuple[SizePreset, ...],
    run_count: int,
    head: str,
    encoder: str,
    skip_baselines: bool,
    precision: Any,
    as_json: bool,
) -> None:
    """Time RefineCap against its baselines. Default: every benchmark with one, at both sizes."""
    hardware, results = select_hardware(RuntimeParams(precision=precision)), []
    default_names = [name for name, benchmark in BENCHMARKS.items() if benchmark.baselines]
    with tempfile.TemporaryDirectory() as directory:
        for name in names or default_names:
            image_counts_by_size = BENCHMARKS[name].image_counts_by_size
            for size in sizes or ("paper", "small"):
                image_counts = image_counts_by_size and image_counts_by_size[size == "small"]
                workload = Workload(size, hardware, Path(directory), image_counts, head, encoder)
                results.append(_run_benchmark(name, workload, run_count, skip_baselines))
                click.echo(_format_result(results[-1]), err=as_json)
    if as_json:
        click.echo(json.dumps(results, indent=2))


def _run_benchmark(
    name: str, workload: Workload, run_count: int, skip_baselines: bool
) -> dict[str, Any]:
    benchmark = BENCHMARKS[name]
    skipped: list[str] = []

    def time_implementation(implementation: Implementation) -> Timing | None:
        log_message(f"Timing {name} at the {workload.size} size: {implementation.name}")
        try:
            return time_in_subprocess(implementation, workload, run_count)
        except (ModuleNotFoundError, UserError) as error:
            skipped.append(f"{implementation.name}: {error}")
            return None

    def convert_to_unit(seconds: float) -> float:
        return {"ms": 1000 * seconds, "s": seconds, "images": 1 / seconds}[
            benchmark.unit.split("/")[0]
        ]

    measured = time_implementation(benchmark.refinecap)
    baseline_timings = [
        (timing, implementation.name)
        for implementation in benchmark.baselines
        if not skip_baselines and (timing := time_implementation(implementation))
    ]
    baseline, baseline_name = min(
        baseline_timings, key=lambda pair: pair[0].median, default=(None, None)
    )
    result: dict[str, Any] = {
        "name": name,
        "size": workload.size,
        "device": _format_device(workload.hardware),
        "unit": benchmark.unit,
        "ours": measured and convert_to_unit(measured.median),
        "peer": baseline and convert_to_unit(baseline.median),
        "peer_name": baseline_name,
        "speedup": measured and baseline and baseline.median / measured.median,
        "skipped": skipped,
    }
    for key, timing in (("ours", measured), ("peer", baseline)):
        if timing:
            details = asdict(timing)
            values = sorted(map(convert_to_unit, details.pop("seconds")))
            result[f"{key}_details"] = {"low": values[0], "high": values[-1], **details}
    return result


def _format_result(result: dict[str, Any]) -> str:
    speedup = f": {result['speedup']:.2f}x" if result["speedup"] else ""
    lines = [f"{result['name']}, {result['size']} size, {result['device']}{speedup}"]
    for key, name in (("ours", "RefineCap"), ("peer", result["peer_name"])):
        if details := result.get(f"{key}_details"):
            mean_length = details["caption_tokens"]
            lines.append(
                f"  {name:<32} {result[key]:9,.2f} {result['unit']} ({details['low']:,.2f} to "
                f"{details['high']:,.2f}); start-up {details['start_up_seconds']:.1f} s, compiling "
                f"{details['compile_seconds']:.1f} s, peak {details['peak_memory_mb']:,.0f} MB"
                + (f", {mean_length:.1f} tokens per caption" if mean_length else "")
            )
    return "\n".join(lines + [f"  skipped {reason}" for reason in result["skipped"]])


def _format_device(hardware: Hardware) -> str:
    precision = str(hardware.dtype).removeprefix("torch.")
    if hardware.device.type == "cuda":
        return f"{torch.cuda.get_device_name(hardware.device)}, {precision}"
    architecture = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"cpu ({architecture}, {torch.get_num_threads()} threads), {precision}"


if __name__ == "__main__":
    main()
