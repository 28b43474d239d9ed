"""The benchmark's check of results, on the CPU and on small cases. Timing needs a GPU."""

from pathlib import Path

import pytest
import torch

CASES = [
    *(("paged_attention", (3, 1, 600, 4, 2, 32, kind)) for kind in ("mixed", "wide", "fp8")),
    ("paged_attention", (2, 1, 40, 2, 1, 16, "skewed")),
    ("paged_attention", (2, 1, 40, 2, 1, 576, "latent")),
    ("norm_rotary_cache", (1, 4, 2, 16)),
    ("sample", (9, 500, 0.7, 20)),
    ("sample", (9, 500, 0, 0)),
]


@pytest.fixture
def benchmarks(device, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import measure, peers, workloads

    monkeypatch.setattr(workloads.Workload, "device", device)
    return measure.check, peers.imported, workloads.WORKLOADS


@pytest.mark.parametrize(("op", "shape"), CASES)
@torch.inference_mode()
def test_wrong_and_missing_contenders_are_named(benchmarks, op, shape):
    check, imported, workloads = benchmarks

    class Contest(workloads[op]):
        def right(self):
            self.reference()

        def slightly_wrong(self):
            self.reference()
            if op == "sample":
                self.ids[3] = self.logits[3].argmin()
            else:
                (self.out if op == "paged_attention" else self.key_cache).mul_(1.2)

        def missing(self):
            imported("no_such_peer")

    wrong, left_out = check(Contest, shape, ["ours", "right", "slightly_wrong", "missing"])
    assert wrong is None
    assert list(left_out) == ["slightly_wrong", "missing"]
    assert "No module named 'no_such_peer'" in left_out["missing"]
    Contest.ours = Contest.slightly_wrong
    assert check(Contest, shape, ["ours"])[0]
