"""Write each image's regions to data/features.h5, from a detector, a grid or a feature file."""

import click

from refinecap.console import Command
from refinecap.datasets.image_directory import get_image_directory
from refinecap.datasets.manifest import read_images
from refinecap.hardware import disable_malloc_trim, init_process_group
from refinecap.params import load_params
from refinecap.regions.extraction import create_extraction_job, create_import_job, run_job
from refinecap.regions.reuse import list_earlier_stores
from refinecap.regions.spot_check import select_reproducible_stores
from stages import paths


@click.command(cls=Command, help=__doc__)
def main() -> None:
    params = load_params()
    image_list = read_images(paths.IMAGES)
    disable_malloc_trim()
    with init_process_group(params.runtime) as hardware:
        earlier_paths = []
        if params.extract.source == "file":
            job = create_import_job(image_list.images, params.extract)
        else:
            image_directory = get_image_directory(params.data)
            job = create_extraction_job(
                image_list, image_directory, params.extract, params.runtime, hardware
            )
            if hardware.is_main_process:
                earlier_paths = select_reproducible_stores(job, list_earlier_stores(paths.FEATURES))
        run_job(job, paths.FEATURES, hardware, earlier_paths)


if __name__ == "__main__":
    main()
