import json
import subprocess

import pytest
from dvc.repo import Repo

from refinecap.datasets.manifest import CaptionedImage, write_captions
from refinecap.errors import UserError
from refinecap.files import write_text
from refinecap.metrics import comparison
from refinecap.metrics.comparison import compare_runs
from refinecap.report import comparison_gallery
from stages import paths


def run_git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def write_run_outputs(correct_count, reference="a dog"):
    """Write outputs for 10 images: `correct_count` SCST captions are "a dog", no XE caption is."""
    images = [CaptionedImage(index, "test", (reference,)) for index in range(10)]
    write_captions(paths.REFERENCES, images)
    for model, count in (("xe", 0), ("scst", correct_count)):
        records = [
            {"image_id": index, "caption": "a dog" if index < count else "no"}
            for index in range(10)
        ]
        write_text(paths.get_captions_path(model, "test"), json.dumps(records))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("site")))
        run_git("init")
        run_git("config", "user.name", "test")
        run_git("config", "user.email", "test@example.com")
        repo = Repo.init()
        run_git("commit", "-m", "empty")
        run_git("tag", "empty")
        outputs = [
            paths.REFERENCES,
            *(paths.get_captions_path(model, "test") for model in paths.MODELS),
        ]
        repo.stage.add(name="all", cmd="true", outs=list(map(str, outputs)))
        for tag, correct_count, reference in (
            ("uncached", 1, "a dog"),
            ("cat", 2, "a cat"),
            ("v1", 3, "a dog"),
        ):
            write_run_outputs(correct_count, reference)
            repo.commit(None, force=True)
            run_git("add", ".")
            run_git("commit", "-m", tag)
            run_git("tag", tag)
            if tag == "uncached":
                for cache_file in list((root / ".dvc/cache").glob("files/md5/*/*")):
                    cache_file.unlink()
        write_run_outputs(7)
        repo.commit(None, force=True)
        repo.experiments.save(name="my-ablation")
        write_run_outputs(9)
        repo.close()
        patch.chdir(root / "data")  # the project root must be found from a subdirectory
        yield root


def compare_rouge(a, b, **options):
    result = compare_runs(a, b, metrics=["ROUGE-L"], resamples=100, **options)
    difference = result.differences["ROUGE-L"]
    return round(difference.a, 6), round(difference.b, 6)


def test_compare_loads_revisions_experiments_files_and_workspace(project):
    assert compare_rouge(["HEAD"], ["my-ablation"]) == (0.3, 0.7)
    assert compare_rouge(["v1:xe"], ["workspace", "my-ablation"]) == (0, 0.8)
    assert compare_rouge(["HEAD"], ["captions/scst_test.json"], model="xe") == (0, 0.9)
    assert compare_rouge(["cat"], ["HEAD"], references=project / paths.REFERENCES) == (0.2, 0.3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cat", "different references for 10 images"),
        ("typo", "not a file, git revision or DVC experiment"),
        ("empty", "data/captions/scst_test.json is not tracked at empty"),
        ("uncached", "not in the local DVC cache"),  # must not fall back to the workspace file
    ],
)
def test_compare_rejects_invalid_revisions(project, name, message):
    with pytest.raises(UserError, match=message):
        compare_rouge(["workspace"], [name])


def test_path_constants_match_stage_paths():
    fields = {"model": "xe", "split": "val"}
    captions_path = comparison.CAPTIONS_PATH_TEMPLATE.format(**fields)
    assert captions_path == paths.get_captions_path("xe", "val").as_posix()
    predictions_path = comparison.PREDICTIONS_PATH_TEMPLATE.format(**fields)
    assert predictions_path == paths.get_predictions_path("xe", "val").as_posix()
    assert comparison.MODELS == paths.MODELS
    actual = [
        comparison.MANIFEST_PATH,
        comparison_gallery.IMAGE_LIST_PATH,
        comparison_gallery.FEATURES_PATH,
    ]
    assert actual == [path.as_posix() for path in (paths.REFERENCES, paths.IMAGES, paths.FEATURES)]
