"""CHAIR (Rohrbach et al., 2018): the rate of object hallucination in captions."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refinecap.datasets.image_ids import get_basename, normalize_name
from refinecap.datasets.manifest import ImageId
from refinecap.datasets.readers.annotations import read_bytes
from refinecap.errors import UserError
from refinecap.metrics.diagnostics.object_names import MODIFIERS, build_phrase_table
from refinecap.metrics.scorer import Tokens


class InstanceAnnotations:
    """The object categories in each image, from COCO instance annotations."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """Read the `paths` whose name starts with "instances", or all `paths` if none does."""
        self._categories_by_image: dict[str, set[str]] = {}
        categories: set[str] = set()
        instance_paths = [path for path in paths if path.name.lower().startswith("instances")]
        for path in instance_paths or paths:
            categories |= self._load_annotations(path)
        self._phrase_table = build_phrase_table(sorted(categories))
        self._max_phrase_length = max(map(len, self._phrase_table))

    def _load_annotations(self, path: Path) -> set[str]:
        """Add the annotations in `path` and return its category names."""
        try:
            content = json.loads(read_bytes(path), object_hook=_drop_segmentation)
            category_names = {entry["id"]: entry["name"].lower() for entry in content["categories"]}
            for image in content["images"]:
                categories = self._categories_by_image.setdefault(str(image["id"]), set())
                if "file_name" in image:  # datasets without image ids use the file name as the id
                    file_name = get_basename(normalize_name(image["file_name"]))
                    self._categories_by_image.setdefault(file_name, categories)
            for annotation in content["annotations"]:
                categories = self._categories_by_image[str(annotation["image_id"])]
                categories.add(category_names[annotation["category_id"]])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UserError(
                f"Cannot read {path} as COCO instance annotations: {cause}. Set score.instances "
                "to a file such as instances_val2014.json, or to null."
            ) from error
        if not category_names or not content["annotations"]:
            raise UserError(
                f"{path} has no {'annotations' if category_names else 'categories'}, so CHAIR is "
                "undefined. Set score.instances to a file such as instances_val2014.json, or to "
                "null."
            )
        return set(category_names.values())

    def __contains__(self, image_id: ImageId) -> bool:
        return str(image_id) in self._categories_by_image

    def find_mentions(self, tokens: Tokens) -> list[str]:
        """Return the category of each object mention, by longest match ("hot dog", not "dog")."""
        mentions: list[str] = []
        start, modifier_end = 0, -1
        while start < len(tokens):
            ends = range(min(start + self._max_phrase_length, len(tokens)), start, -1)
            matching_ends = (end for end in ends if tuple(tokens[start:end]) in self._phrase_table)
            end = next(matching_ends, start + 1)
            if category := self._phrase_table.get(tuple(tokens[start:end])):
                if start == modifier_end:
                    mentions.pop()
                mentions.append(category)
                modifier_end = end if tokens[end - 1] in MODIFIERS else -1
            start = end
        return mentions

    def compute_chair(
        self,
        image_ids: Sequence[ImageId],
        captions: Sequence[Tokens],
        references: Sequence[Sequence[Tokens]],
    ) -> dict[str, float]:
        """Compute CHAIRs (per caption) and CHAIRi (per mention) over the annotated images.

        A mention is a hallucination unless its category is annotated or occurs in a reference.
        The result is empty if no caption mentions a category.
        """
        hallucination_counts, mention_count = [], 0
        for image_id, caption, reference_set in zip(image_ids, captions, references, strict=True):
            if image_id in self:
                annotated_categories = self._categories_by_image[str(image_id)]
                ground_truth = annotated_categories.union(*map(self.find_mentions, reference_set))
                mentions = self.find_mentions(caption)
                hallucination_counts.append(sum(name not in ground_truth for name in mentions))
                mention_count += len(mentions)
        if not mention_count:  # for example, captions and category names in different languages
            return {}
        return {
            "CHAIRs": sum(map(bool, hallucination_counts)) / len(hallucination_counts),
            "CHAIRi": sum(hallucination_counts) / mention_count,
        }


def _drop_segmentation(json_object: dict[str, Any]) -> dict[str, Any]:
    """Discard polygons while parsing; those of COCO's training set take gigabytes of memory."""
    json_object.pop("segmentation", None)
    return json_object
