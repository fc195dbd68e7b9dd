"""Synthetic outputs of a completed pipeline run, generated from demo scenes without training."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from refinecap.datasets.demo.cache import SCENE_SIZE
from refinecap.datasets.demo.generation import ensure_demo_dataset
from refinecap.datasets.leakage import Leakage, write_leakage
from refinecap.datasets.manifest import (
    CaptionedImage,
    ImageFile,
    ImageManifest,
    write_captions,
    write_images,
)
from refinecap.files import write_text
from refinecap.params import DataParams
from refinecap.predictions import Predictions
from refinecap.regions.store import Regions, write_store
from refinecap.text.corpus import Corpus
from refinecap.text.vocabulary import END, SPECIAL_TOKENS, Vocabulary
from stages import paths

XE_CURVE = """epoch,phase,loss,val_loss,CIDEr-D,BLEU-1,BLEU-4
1,tags,0.6,0.5,,,
2,xe,3.0,2.5,0.4,0.5,0.1
3,xe,2.0,2.1,0.8,0.6,0.2
4,xe,1.5,2.2,0.7,0.6,0.2
"""
SCST_CURVE = """epoch,phase,reward,baseline,val_loss,CIDEr-D,BLEU-1,BLEU-4
3,scst,,,2.1,0.8,0.6,0.2
4,scst,0.55,0.54,2.3,0.9,0.7,0.3
"""


def generate_demo_scenes(scene_count):
    """Return parallel lists of `CaptionedImage`, `ImageFile` and ground-truth box arrays."""
    Path("params.yaml").write_text(f"data: {{demo_scenes: {scene_count}}}")
    dataset_directory = ensure_demo_dataset(DataParams(demo_scenes=scene_count))
    images, files, boxes = [], [], []
    for split in ("train", "val", "test"):
        captions, instances = (
            json.loads((dataset_directory / f"annotations/{kind}_{split}.json").read_text())
            for kind in ("captions", "instances")
        )
        for image in captions["images"]:
            references = _select_annotation_values(captions, image["id"], "caption")
            xywh_boxes = _select_annotation_values(instances, image["id"], "bbox")
            images.append(CaptionedImage(image["id"], split, tuple(references)))
            files.append(ImageFile(image["id"], f"{split}/{image['file_name']}", "digest"))
            boxes.append(np.array([[x, y, x + w, y + h] for x, y, w, h in xywh_boxes]))
    return images, files, boxes


def _select_annotation_values(coco_json, image_id, key):
    return [record[key] for record in coco_json["annotations"] if record["image_id"] == image_id]


def write_run_outputs(images, files, boxes, refine=True, size=SCENE_SIZE):
    """Write the report stage's inputs.

    SCST predicts each image's first reference; XE predicts the next image's first reference.
    """
    ids = [image.id for image in images]
    write_captions(paths.REFERENCES, images)
    write_leakage(paths.LEAKAGE, Leakage({}, {}))
    write_images(paths.IMAGES, ImageManifest(files, is_demo=True))
    regions = (
        Regions(np.ones((len(image_boxes), 2), np.float16), image_boxes, size=size)
        for image_boxes in boxes
    )
    write_store(paths.FEATURES, ids, regions, max(map(len, boxes)), {})
    references = [
        [caption.lower().rstrip(" .").split() for caption in image.captions] for image in images
    ]
    corpus = Corpus.from_words(ids, [image.split for image in images], references)
    corpus.save(paths.CORPUS)
    counts = Counter(
        word for image in references for caption in image for word in caption if len(word) > 3
    )
    vocabulary = Vocabulary(SPECIAL_TOKENS + corpus.lexicon, tuple(dict(counts.most_common(1000))))
    rng, diagnostics = np.random.default_rng(0), {}
    for shift, model in ((1, "xe"), (0, "scst")):
        for split in paths.SCORED_SPLITS:
            rows = corpus.get_split_rows(split)[
                ::-1
            ]  # reversed, so the report must match rows by image id
            captions = [
                (references[(row + shift) % len(ids)] or references[0])[0][:20] for row in rows
            ]
            tokens = np.zeros((len(rows), 21), np.int32)
            for token_ids, caption in zip(tokens, captions, strict=True):
                token_ids[: len(caption) + 1] = [*map(vocabulary.token_to_id.get, caption), END]
            labels = corpus.compute_concept_labels(vocabulary, rows)[:, : None if refine else 0]
            confidences = (0.4 * labels + 0.6 * rng.random(labels.shape)).astype(np.float32)
            is_concept = np.isin(tokens, vocabulary.concept_ids)
            logit_biases = rng.normal(0.5, 1, tokens.shape) * is_concept * refine
            top_regions = rng.integers([[len(boxes[row])] for row in rows], size=labels.shape)
            split_ids, truncated = [ids[row] for row in rows], np.zeros(len(rows), bool)
            Predictions(
                split_ids, vocabulary, tokens, truncated, logit_biases, confidences, top_regions
            ).save(paths.get_predictions_path(model, split))
            results = [
                {"image_id": image_id, "caption": vocabulary.decode(token_ids)}
                for image_id, token_ids in zip(split_ids, tokens, strict=True)
            ]
            write_text(paths.get_captions_path(model, split), json.dumps(results))
            scores = {"BLEU-4": 0.3 + shift / 100, "CIDEr-D": 1 - shift / 4 + len(split) / 100}
            scores |= {"images": len(rows), "references": "crc32:98dda5eb"}
            has_references = any(references[row] for row in rows)
            write_text(
                paths.get_scores_path(model, split), json.dumps(scores if has_references else {})
            )
            diagnostics[f"{model}_{split}"] = {"words_used": 1234, "bad_endings": 0.0125}
    write_text(paths.DIAGNOSTICS, json.dumps(diagnostics))
    write_text(paths.get_curve_path("xe"), XE_CURVE)
    write_text(paths.get_curve_path("scst"), SCST_CURVE)
