from pathlib import Path

import click

from refinecap.console import Command
from refinecap.extensions import list_extension_files
from refinecap.hardware import init_process_group
from refinecap.model.storage import Model
from refinecap.params import load_params
from refinecap.training.scst import train_scst
from stages import paths
from stages.training import compute_checkpoint_key, load_training_inputs


@click.command(cls=Command)
def main() -> None:
    """Fine-tune the XE model with REINFORCE, on the weighted sum of scst.rewards."""
    params = load_params()
    with init_process_group(params.runtime) as hardware:
        inputs, xe_model = load_training_inputs(), Model.load(paths.get_model_path("xe"), Path())
        input_paths = [paths.get_model_path("xe"), *list_extension_files(params, "scst")]
        checkpoint_key = compute_checkpoint_key(params, hardware, {"scst"}, input_paths)
        with hardware.lock_scratch_directory("scst", checkpoint_key) as checkpoint_directory:
            result = train_scst(params, xe_model, inputs, hardware, checkpoint_directory)
            if hardware.is_main_process:
                result.save(paths.get_model_path("scst"), paths.get_curve_path("scst"))


if __name__ == "__main__":
    main()
