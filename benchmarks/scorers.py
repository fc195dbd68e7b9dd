"""The reward and metric baselines: sacreeos and pycocoevalcap."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout

import numpy as np

from benchmarks.workload import BATCH_SIZE, CAPTIONS_PER_IMAGE, Job, Workload
from refinecap.formats import Array
from refinecap.metrics.meteor import require_meteor


def build_sacreeos_reward(workload: Workload) -> Callable[[Array, list[list[str]]], Array]:
    from sacreeos.metric.cider_d import CiderD

    # The Python implementation, because the PyPI release omits the C++ core.
    references = [
        [f"{text} <end>" for text in image] for image in workload.texts[: workload.image_counts[0]]
    ]
    metric = CiderD(corpus_refss=references)

    def compute_rewards(rows: Array, samples: list[list[str]]) -> Array:
        sample_references = [references[row] for row in rows.repeat(CAPTIONS_PER_IMAGE)]
        return metric.compute([" ".join(words) for words in samples], sample_references)[1]

    return compute_rewards


def build_reward_job(workload: Workload) -> Job:
    compute_rewards, rows = build_sacreeos_reward(workload), workload.corpus.get_split_rows("train")
    samples = [
        [*words, "<end>"]
        for words in workload.generate_sentences(BATCH_SIZE * CAPTIONS_PER_IMAGE, seed=1)
    ]
    batches = np.split(rows[: 10 * BATCH_SIZE], 10)

    def run_iteration() -> None:
        for batch in batches:
            compute_rewards(batch, samples)

    return Job(run_iteration, len(batches))


def build_score_job(workload: Workload) -> Job:
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    require_meteor()  # checks for Java, which PTBTokenizer also needs
    captions, references = workload.generate_scoring_texts()
    datasets = [
        {image: [{"caption": text} for text in texts] for image, texts in enumerate(dataset)}
        for dataset in (references, [[caption] for caption in captions])
    ]

    def run_iteration() -> None:
        tokenized = [PTBTokenizer().tokenize(dataset) for dataset in datasets]
        with redirect_stdout(io.StringIO()):
            for scorer in (Bleu(4), Rouge(), Cider()):
                scorer.compute_score(*tokenized)

    return Job(run_iteration, len(captions))
