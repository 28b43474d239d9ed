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


PRODUCTS = [
    *(
        ("linear", f, (256, 256), "standard")
        for f in ("bf16", "fp8", "fp8_blocks", "int4", "mxfp4")
    ),
    ("linear", "fp8_blocks", (128, 256), "quantising"),
    ("layer", "fp8", (128, 256, 128), "qwen3"),
    ("experts", "bf16", (4, 2, 128, 64), "lora"),
    ("experts", "fp8_blocks", (4, 2, 128, 128), "skewed"),
    ("experts", "int4", (4, 2, 256, 128), "standard"),
    ("experts", "mxfp4", (4, 2, 96, 64), "gpt-oss"),
]


@pytest.mark.parametrize("fields", PRODUCTS, ids=lambda fields: f"{fields[0]}-{fields[1]}")
def test_products_are_checked_against_fp64(benchmarks, device, fields):
    from benchmarks.products import case, cases, measure

    class Contest(cases.OPS[fields[0]]):
        def contenders(self):
            ours = {n: call for n, call in super().contenders().items() if measure.is_ours(n)}
            wrong = {
                "wrong": lambda: 1.2 * self.ours(),
                "missing": lambda: benchmarks[1]("no_peer"),
            }
            return ours | wrong | {"barred": self.ours}

    Contest.device = device
    result = measure.check(Contest, case.Key(*fields, tokens=5), "barred".__ne__)
    assert list(result.left_out) == ["wrong", "missing"]
    assert result.errors and all(map(measure.is_ours, result.errors))


def test_the_report_of_products_compares_with_the_fastest_peer(benchmarks):
    from benchmarks.products import cases, measure, report

    few, many = cases.chosen(["experts,bf16,standard,128x8x2048x768"])[::3]
    results = [
        measure.Result(key, times=times, errors=dict.fromkeys(times, 0.01) | errors)
        for key, times, errors in (
            (few, {"ours": 10, "triton": 40, "triton_tuned/0": 50, "triton_tuned/1": 20}, {}),
            (many, {"ours": 200, "triton": 200, "triton_tuned/0": 100}, {"triton": 0.005}),
        )
    ]
    slower = measure.Result(few, times={"ours": 15}, left_out={"ours/fused": "no reason"})
    tables = report.tables(results, [slower], bandwidth=1e6)
    for row in (
        "| 2 | 2.00x | 4.00x | 1.00x | 1.00x at 4096 x 2048 x 768 | 1.00x | 0.50x at 4096",
        "| 10.0 / 20.0 | 200 / 100 |",
        "| 1.00% | 1.00x | 2.00x |",
        "| 1.50x |  | 1.50x |",
        "WRONG: ours/fused, no reason",
    ):
        assert row in tables
