import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.training.two_processes import save_results


def test_two_ranks_match_single_process_gradients_curve_and_captions(tmp_path):
    save_results(tmp_path, 1)
    subprocess.run(
        [sys.executable, "-m", "tests.training.two_processes", str(tmp_path)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        check=True,
        timeout=300,
    )
    single_process, distributed = (
        torch.load(tmp_path / f"{world_size}.pt") for world_size in (1, 2)
    )
    assert (
        distributed["decoded"]
        == single_process["decoded"]
        == sorted(set(single_process["decoded"]))
    )
    torch.testing.assert_close(
        distributed.pop("curve"), single_process.pop("curve"), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(distributed, single_process, atol=1e-5, rtol=1e-4)
