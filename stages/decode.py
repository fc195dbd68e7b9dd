import json
from pathlib import Path

import click

from refinecap.console import Command, log_message
from refinecap.decoding.batching import predict_captions, require_same_images, select_batch_size
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch
from refinecap.engine.execution import Execution
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.files import write_text
from refinecap.hardware import disable_malloc_trim, init_process_group
from refinecap.model.storage import Model
from refinecap.params import load_params
from refinecap.predictions import Predictions
from refinecap.regions.store import FeatureStore
from refinecap.text.corpus import Corpus
from stages import paths


@click.command(cls=Command)
def main() -> None:
    """Caption the validation and test images with both models, by beam search."""
    params = load_params()
    strategy = BeamSearch(params.decode.beam, params.decode.length_penalty)
    disable_malloc_trim()
    with init_process_group(params.runtime) as hardware:
        store, corpus = FeatureStore(paths.FEATURES), Corpus.load(paths.CORPUS)
        require_same_images(store, corpus.ids)
        execution = Execution.from_hardware(hardware, optimize=params.runtime.optimize)
        loader = FeatureLoader(store, execution, params.runtime.workers)
        batch_size = select_batch_size(execution, strategy.width, params.runtime.images_at_once)
        for model_name in paths.MODELS:
            model = Model.load(paths.get_model_path(model_name), Path())
            model.require_extractor(store.extractor, paths.get_model_path(model_name))
            generator = CaptionGenerator([model.network], execution)
            for split in paths.SCORED_SPLITS:
                rows, label = corpus.get_split_rows(split), f"{model_name} {split}"
                predictions = predict_captions(
                    generator, strategy, corpus.ids, rows, loader, batch_size, label
                )
                log_message(
                    f"{label}: {len(rows):,} captions, "
                    f"{predictions.truncated.sum():,} truncated at text.max_words."
                )
                if hardware.is_main_process:
                    _write_outputs(predictions, model_name, split)


def _write_outputs(predictions: Predictions, model_name: str, split: str) -> None:
    results = [
        {"image_id": image_id, "caption": predictions.vocabulary.decode(tokens)}
        for image_id, tokens in zip(predictions.ids, predictions.tokens.tolist(), strict=True)
    ]
    lines = ",\n".join(json.dumps(result, ensure_ascii=False) for result in results)
    write_text(paths.get_captions_path(model_name, split), f"[\n{lines}\n]\n")
    predictions.save(paths.get_predictions_path(model_name, split))


if __name__ == "__main__":
    main()
