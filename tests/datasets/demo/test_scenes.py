import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pycocotools.coco import COCO

from refinecap.datasets.demo import coco_writer
from refinecap.datasets.demo.cache import SCENE_SIZE, get_demo_directory
from refinecap.datasets.demo.captions import generate_captions
from refinecap.datasets.demo.generation import ensure_demo_dataset
from refinecap.datasets.demo.scenes import COLORS, SHAPES, make_scene
from refinecap.datasets.images import load_image
from refinecap.params import DataParams

DATA = DataParams(demo_scenes=20)


@pytest.fixture(autouse=True)
def project_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))


def test_scene_is_determined_by_seed():
    assert make_scene(1, 5) == make_scene(1, 5)
    assert make_scene(1, 5).objects != make_scene(2, 5).objects


def test_boxes_and_captions_match_rendered_objects():
    mention_pattern = re.compile(rf"(?:({'|'.join(COLORS)}) )?\b({'|'.join(SHAPES)})\b")
    for scene_id in range(60):
        scene = make_scene(0, scene_id)
        assert 2 <= len(scene.objects) <= 4
        for obj in scene.objects:
            crop = np.asarray(scene.image.crop(obj.box), int)
            assert (np.abs(crop - COLORS[obj.color]).max(2) <= 20).mean() > 0.2
        captions = generate_captions(scene, 0, scene_id)
        assert len(set(captions)) == 5
        present = {(color, obj.shape) for obj in scene.objects for color in (obj.color, "")}
        for caption in captions:
            mentioned = set(mention_pattern.findall(caption.replace("circle", "ball")))
            assert mentioned and mentioned <= present


def test_demo_dataset_loads_with_pycocotools():
    directory = ensure_demo_dataset(DATA)
    assert (
        directory
        == get_demo_directory(DATA)
        != get_demo_directory(DataParams(demo_scenes=20, seed=1))
    )
    for split, image_count in {"train": 16, "val": 2, "test": 2}.items():
        captions = COCO(directory / "annotations" / f"captions_{split}.json")
        instances = COCO(directory / "annotations" / f"instances_{split}.json")
        assert len(captions.imgs) == image_count
        for scene_id, image in captions.imgs.items():
            assert load_image(directory / split / image["file_name"]).size == SCENE_SIZE
            assert len(captions.imgToAnns[scene_id]) == 5
            assert len(instances.imgToAnns[scene_id]) == len(make_scene(0, scene_id).objects)


def test_interrupted_generation_is_retried_once_by_concurrent_callers(monkeypatch):
    generated_ids = []

    def interrupt_fifth_call(seed, scene_id):
        generated_ids.append(scene_id)
        if len(generated_ids) == 5:
            raise KeyboardInterrupt
        return make_scene(seed, scene_id)

    monkeypatch.setattr(coco_writer, "make_scene", interrupt_fifth_call)
    with pytest.raises(KeyboardInterrupt):
        ensure_demo_dataset(DATA)
    assert not get_demo_directory(DATA).exists()
    with ThreadPoolExecutor(3) as pool:
        (directory,) = set(pool.map(ensure_demo_dataset, [DATA] * 3))
    assert len(generated_ids) == 5 + 20
    assert (
        len(json.loads((directory / "annotations/captions_train.json").read_text())["images"]) == 16
    )


def test_stale_cached_datasets_are_evicted():
    directories = [ensure_demo_dataset(DataParams(demo_scenes=20, seed=seed)) for seed in range(5)]
    assert all(directory.exists() for directory in directories)
    for mtime, directory in enumerate(directories):
        os.utime(directory, (mtime, mtime))
    ensure_demo_dataset(DATA)
    assert [directory.exists() for directory in directories] == [True, False, False, True, True]
