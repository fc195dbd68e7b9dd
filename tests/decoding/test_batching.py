import numpy as np
import pytest
import torch

from refinecap.decoding.batching import predict_captions
from refinecap.decoding.generator import CaptionGenerator
from refinecap.decoding.strategies import BeamSearch
from refinecap.engine.feature_loader import FeatureLoader
from refinecap.text.vocabulary import END, START
from tests import toys


@pytest.mark.parametrize(
    "execution", [toys.DYNAMIC, toys.STATIC, toys.REFERENCE], ids=["dynamic", "static", "reference"]
)
@pytest.mark.parametrize("head", toys.HEADS)
@torch.no_grad()
def test_predictions_contain_logit_biases_and_top_regions(head, execution, tmp_path):
    inputs, network = toys.build_inputs(tmp_path), toys.build_network(head)
    store, rows = inputs.store, inputs.corpus.get_split_rows("val")
    generator, loader = CaptionGenerator([network], execution), FeatureLoader(store, execution, 0)
    predictions = predict_captions(generator, BeamSearch(2), inputs.corpus.ids, rows, loader, 4, "")
    assert predictions.ids == [store.ids[row] for row in rows]
    assert predictions.truncated.tolist() == [END not in tokens for tokens in predictions.tokens]
    for index, row in enumerate(rows):
        caption = toys.strip_padding(predictions.tokens[index])
        features = torch.tensor(store.features[row, : store.counts[row]])
        f, h = toys.compute_reference_states(network, features, [START, *caption[:-1]])
        for token, h_t, logit_bias in zip(
            caption, h, predictions.logit_biases[index], strict=False
        ):
            expected_biases = dict(
                zip(
                    network.concept_ids.tolist(),
                    toys.compute_reference_biases(network, f, h_t),
                    strict=True,
                )
            )
            assert logit_bias == pytest.approx(float(expected_biases.get(token, 0)), abs=1e-4)
        if head == "evidence":
            assert (
                predictions.regions[index].tolist() == network.head.evidence(f).argmax(0).tolist()
            )


def test_loaded_batches_are_independent_of_worker_count(tmp_path):
    store = toys.build_inputs(tmp_path).store
    batches = np.array_split(np.random.default_rng(0).permutation(30), 8)
    for worker_count in (0, 4):
        region_batches = FeatureLoader(store, toys.DYNAMIC, worker_count).load_batches(batches)
        for rows, regions in zip(batches, region_batches, strict=True):
            assert np.array_equal(regions.features, store.features[rows])
            assert np.array_equal(regions.mask.sum(1), store.counts[rows])
