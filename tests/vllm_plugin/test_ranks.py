"""Tensor and expert parallelism, over two real processes."""

import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks_give_the_whole_layers_results(tmp_path):
    variables = dict(VLLM_PLUGINS="llm_kernels", GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "vllm_plugin.rank", tmp_path / "store", rank],
            cwd=Path(__file__).parents[1],
            env=os.environ | variables | dict(OMP_NUM_THREADS="1"),
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
