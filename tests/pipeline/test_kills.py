import random
import shutil

import yaml

from tests.pipeline.kills import run_repro
from tests.pipeline.projects import copy_checkout, flatten_params


def test_killed_run_resumes_to_bit_identical_outputs(completed_project, tmp_path):
    params = flatten_params(yaml.safe_load((completed_project.root / "params.yaml").read_bytes()))
    project = copy_checkout(tmp_path / "checkout", params | {"runtime.save_seconds": 0})
    # The installed copy has the same sources, and its compiled kernels save most of the run time.
    shutil.copytree(
        completed_project.root / ".refinecap", project.root / "refinecap", dirs_exist_ok=True
    )
    rng = random.Random(0)
    markers = ("Running stage 'vocab'", "xe 2/", "scst 2/", "Running stage 'score'")
    results = [run_repro(project, marker, rng.uniform(0, 0.03)) for marker in markers]
    assert all(result.was_killed for result in results)
    assert any("Resuming" in result.log for result in results)

    # Simulate a kill while DVC is writing its lock files.
    lock_path = project.root / "dvc.lock"
    lock_path.write_bytes(lock_path.read_bytes().rpartition(b"md5: ")[0] + b"md")
    (project.root / ".dvc/tmp/rwlock").write_bytes(b"")
    final_result = run_repro(project)
    assert final_result.repaired_files == ["dvc.lock", "rwlock"]
    assert "Running stage 'xe'" not in final_result.log
    assert project.hash_outputs() == completed_project.hash_outputs()
