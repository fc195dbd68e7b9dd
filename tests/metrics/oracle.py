"""Test oracle: expected tokens and scores, computed by pycocoevalcap."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer


def run_java_tokenizer(captions: Sequence[str], next_caption: str = "A dog") -> list[list[str]]:
    """Return PTBTokenizer's tokens for each caption, with `next_caption` as its lookahead.

    Uses pycocoevalcap's command and punctuation filter through a pipe, because its wrapper writes
    a temporary file into the package directory.
    """
    jar_path = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-XX:TieredStopAtLevel=1", "-Dfile.encoding=UTF-8", "-cp", str(jar_path)]
    command += ["edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    text = "".join(caption.replace("\n", " ") + f"\n{next_caption}\n" for caption in captions)
    process = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    lines = process.stdout.decode().split("\n")[:-1:2]
    assert len(lines) == len(captions)
    punctuation = {"", *ptbtokenizer.PUNCTUATIONS}
    return [
        [token for token in line.rstrip().split(" ") if token not in punctuation] for line in lines
    ]


def compute_pycocoevalcap_scores(references, captions) -> dict[str, tuple[float, np.ndarray]]:
    """Return (corpus score, per-image scores) by metric, for tokenized inputs."""
    ground_truth = {
        index: [" ".join(tokens) for tokens in image_references]
        for index, image_references in enumerate(references)
    }
    results = {index: [" ".join(tokens)] for index, tokens in enumerate(captions)}
    corpus_bleu, image_bleu = Bleu(4).compute_score(ground_truth, results, verbose=0)
    scores = {f"BLEU-{n + 1}": (corpus_bleu[n], np.array(image_bleu[n])) for n in range(4)}
    scores["ROUGE-L"] = Rouge().compute_score(ground_truth, results)
    scores["CIDEr-D"] = Cider().compute_score(ground_truth, results)
    return scores
