from dataclasses import replace

import click

from refinecap.console import Command
from refinecap.datasets.fingerprints import read_training_fingerprints
from refinecap.extensions import list_extension_files
from refinecap.hardware import init_process_group
from refinecap.params import load_params
from refinecap.text.vocabulary import Vocabulary
from refinecap.training.xe import train_xe
from stages import paths
from stages.training import compute_checkpoint_key, load_training_inputs


@click.command(cls=Command)
def main() -> None:
    """Train with cross-entropy, after tag pre-training if xe.tag_epochs is set."""
    params = load_params()
    with init_process_group(params.runtime) as hardware:
        inputs, vocabulary = load_training_inputs(), Vocabulary.load(paths.VOCABULARY)
        input_paths = [paths.VOCABULARY, paths.get_external_inputs_path("xe")]
        input_paths += list_extension_files(params, "xe")
        inputs = replace(inputs, fingerprints=read_training_fingerprints(paths.FINGERPRINTS))
        checkpoint_key = compute_checkpoint_key(
            params, hardware, {"text", "model", "xe"}, input_paths
        )
        with hardware.lock_scratch_directory("xe", checkpoint_key) as checkpoint_directory:
            result = train_xe(params, vocabulary, inputs, hardware, checkpoint_directory)
            if hardware.is_main_process:
                result.save(paths.get_model_path("xe"), paths.get_curve_path("xe"))


if __name__ == "__main__":
    main()
