"""Write scenes in COCO layout: an image directory, captions and instances per split."""

import json
from pathlib import Path
from typing import Any

from refinecap.console import track_progress
from refinecap.datasets.demo.captions import generate_captions
from refinecap.datasets.demo.scenes import SHAPES, SceneObject, make_scene

_SPLIT_BY_LAST_DIGIT = ("test", *["train"] * 8, "val")


def write_scenes(output_directory: Path, seed: int, scene_count: int) -> None:
    annotation_directory = output_directory / "annotations"
    annotation_directory.mkdir(parents=True)
    categories = [{"id": index, "name": shape} for index, shape in enumerate(SHAPES, 1)]
    with track_progress(None, "rendering the demo", "scenes", scene_count) as progress_bar:
        for split in ("train", "val", "test"):
            (output_directory / split).mkdir()
            images: list[dict[str, Any]] = []
            records: dict[str, list[dict[str, Any]]] = {"captions": [], "instances": []}
            for scene_id in range(1, scene_count + 1):
                if _SPLIT_BY_LAST_DIGIT[scene_id % 10] != split:
                    continue
                scene, name = make_scene(seed, scene_id), f"{scene_id:06}.png"
                scene.image.save(output_directory / split / name, compress_level=1)
                width, height = scene.image.size
                images.append({"id": scene_id, "file_name": name, "width": width, "height": height})
                captions = generate_captions(scene, seed, scene_id)
                records["captions"] += [{"image_id": scene_id, "caption": c} for c in captions]
                records["instances"] += [_build_instance(scene_id, obj) for obj in scene.objects]
                progress_bar.update()
            for kind, rows in records.items():
                annotations = [{"id": index, **row} for index, row in enumerate(rows, 1)]
                content = {"info": {}, "images": images, "annotations": annotations}
                if kind == "instances":
                    content["categories"] = categories
                (annotation_directory / f"{kind}_{split}.json").write_text(json.dumps(content))


def _build_instance(image_id: int, obj: SceneObject) -> dict[str, Any]:
    left, top, right, bottom = obj.box
    return {
        "image_id": image_id,
        "category_id": SHAPES.index(obj.shape) + 1,
        "bbox": [round(value, 2) for value in (left, top, right - left, bottom - top)],
        "area": round((right - left) * (bottom - top), 2),
        "iscrowd": 0,
    }
