"""Write the dataset manifest, and fail early if a later stage's input or tool is missing."""

from pathlib import Path

import click

from refinecap.console import Command, log_message
from refinecap.datasets.dataset import read_dataset
from refinecap.datasets.external_inputs import list_input_files, write_hashes
from refinecap.datasets.fingerprints import write_training_fingerprints
from refinecap.datasets.leakage import write_leakage
from refinecap.datasets.manifest import ImageManifest, write_captions, write_images
from refinecap.digests import compute_cached_digests
from refinecap.errors import UserError
from refinecap.extensions import list_extension_files
from refinecap.metrics.meteor import require_meteor
from refinecap.metrics.spice import require_spice
from refinecap.params import Params, load_params
from refinecap.project.library import link_library
from refinecap.regions.inputs import list_external_files
from refinecap.text.tagging import require_pipeline
from stages import paths


@click.command(cls=Command)
def main() -> None:
    """Write the manifest and the digests of the external input files."""
    params = load_params()
    link_library(Path())
    _require_tools(params)
    external_files = {
        "extract": list_external_files(params.extract),
        "xe": [
            *list_input_files("xe.start_from", params.xe.start_from),
            *list_extension_files(params, "xe"),
        ],
        "scst": list_extension_files(params, "scst"),
        "score": list_input_files("score.instances", params.score.instances, pattern="*.json"),
    }
    imports_features = params.extract.source == "file"
    dataset = read_dataset(
        params.data,
        compute_cached_digests,
        needs_images=not imports_features,
        start_from=params.xe.start_from,
    )
    dataset.problems.raise_if_fatal()
    log_message(dataset.format_summary())
    if dataset.problems.items:
        log_message(dataset.problems.format_report(max_examples=3))
    write_images(paths.IMAGES, ImageManifest(dataset.images, is_demo=params.data.root is None))
    write_captions(paths.REFERENCES, dataset.captions)
    write_training_fingerprints(paths.FINGERPRINTS, dataset.training_fingerprints)
    write_leakage(paths.LEAKAGE, dataset.leakage)
    for stage, files in external_files.items():
        write_hashes(paths.get_external_inputs_path(stage), files)


def _require_tools(params: Params) -> None:
    require_pipeline(params.text.pipeline)
    if params.score.meteor:
        require_meteor()
    if params.score.spice:
        try:
            require_spice()
        except UserError as error:
            log_message(f"Note: SPICE will be omitted from the scores. {error}")


if __name__ == "__main__":
    main()
