"""The installed `llm-kernels` command."""

import json
import re

import pytest

from kernels_common import ALL_OPS
from llm_kernels import __version__

from . import sites


def test_doctor_says_what_runs_and_why_not_the_rest(host_with):
    text = sites.output_of(host_with("right", "no_device", "kernels").command("doctor"))
    assert "right 2.5: serves cpu tensors\n  details: plain PyTorch\n" in text
    assert "smoke call: ok" in text
    assert "no_device 2.5: not loaded\n  reason: there is no such card; plug one in\n" in text
    assert "`import kernels` gives this library's short name" in text


def test_doctor_as_json(host_with):
    done = host_with("right", "bad_probe").command("doctor", "--json", LLM_KERNELS_CHECK="0")
    report = json.loads(sites.output_of(done))
    assert (report["ok"], report["version"], report["kernels_name"]) == (True, __version__, None)
    assert report["environment"] == {"LLM_KERNELS_CHECK": "0"}
    broken, right = report["backends"]
    assert (right["name"], right["loaded"], right["smoke_call"]) == ("right", True, "ok")
    assert (broken["loaded"], broken["smoke_call"]) == (False, None)
    assert "ZeroDivisionError" in broken["reason"]
    assert "IndexError" in broken["details"]


@pytest.mark.parametrize(
    ("backends", "message"),
    [((), "No backend is installed."), (("alpha",), "smoke call: out: ")],
)
def test_doctor_fails_if_nothing_can_run(host_with, backends, message):
    done = host_with(*backends).command("doctor")
    assert done.returncode == 1
    assert message in done.stdout


@pytest.mark.parametrize(
    "setting", [{"LLM_KERNELS_BACKEND": "cuda"}, {"LLM_KERNELS_CHECK": "true"}]
)
def test_the_command_explains_a_setting_that_fails_the_import(host_with, setting):
    host, (variable,) = host_with("right"), setting
    module = sites.python(host.folders, "-m", "llm_kernels", "doctor", **setting)
    for done in (module, *(host.command(name, **setting) for name in ("doctor", "check", "bench"))):
        assert done.returncode == 1
        assert "Traceback" not in done.stderr
        assert re.search(f"{variable} (must|demands)", done.stdout + done.stderr)
    assert "\nright 2.5: " in module.stdout


def test_bench_reports_an_op_that_raises(host_with):
    done = host_with("raising").command("bench", "--op", "topk_softmax")
    assert (done.returncode, done.stdout.count("ZeroDivisionError")) == (1, 3)


def test_doctor_notices_a_strangers_kernels_without_importing_it(host_with, tmp_path):
    wheel = sites.write_wheel(tmp_path, "kernels", "0.12.0", "raise SystemExit(3)")
    host = host_with("right", folders=[sites.install(tmp_path / "site", wheel)])
    owner = json.loads(sites.output_of(host.command("doctor", "--json")))["kernels_name"]
    assert (owner["ours"], owner["version"]) == (False, "0.12.0")


def test_check_reports_on_every_op(host_with):
    text = sites.output_of(host_with("right", "no_device").command("check"))
    assert text.startswith(f"```text\nllm-kernels {__version__}")
    assert "reason: there is no such card" in text
    assert re.findall(r"^(\w+) +ok, \d cases$", text, re.MULTILINE) == list(ALL_OPS)
    assert text.endswith(f"All {len(ALL_OPS)} ops agree.\n```\n")


def test_check_goes_on_after_a_wrong_result(host_with):
    chosen = ["awq_dequantize", "topk_softmax", "topk_sigmoid"]
    done = host_with("alpha").command("check", *(f"--op={name}" for name in chosen))
    assert done.returncode == 1
    assert re.findall(r"^(\w+) +FAILED$", done.stdout, re.MULTILINE) == chosen
    assert "  Qwen3-30B-A3B, 37 tokens: weights: 296 of 296 differ" in done.stdout
    assert "paste the report" in done.stderr


def test_check_as_json(host_with):
    done = host_with("alpha").command("check", "--json", "--op", "moe_sum")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["doctor"]["version"]) == (1, False, __version__)
    assert [(op["name"], op["status"], op["tiers"]) for op in report["ops"]] == [
        ("moe_sum", "failed", ["native"]),
        ("moe_weighted_sum", "failed", ["native"]),
    ]


def test_check_fails_without_a_backend(host_with):
    done = host_with("no_device").command("check")
    assert done.returncode == 1
    assert "Nothing was checked: no backend serves cpu" in done.stdout


def test_bench_times_the_chosen_ops(host_with):
    done = host_with("right").command("bench", "--op", "topk_softmax", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    assert done.stderr.strip() == "1/3 topk_softmax"
    rows = re.findall(r"(\d+) +([\d,.]+) +([\d,.]+) +([\d.]+)x", done.stdout)
    assert [row[0] for row in rows] == ["1", "32", "512"]
    for row in rows:
        ours, reference, speed_up = (float(cell.replace(",", "")) for cell in row[1:])
        assert speed_up == pytest.approx(reference / ours, rel=0.02, abs=0.06)
    assert "All 3 results agree with the reference." in done.stdout


def test_bench_takes_a_function_for_all_its_modes(host_with):
    done = host_with("right").command("bench", "--op", "scaled_fp8_quant", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    modes = {f"fp8_quant_{mode}" for mode in ("static", "blocks", "per_tensor", "per_token")}
    assert set(done.stderr.split()[1::2]) == modes


def test_bench_fails_on_a_wrong_result(host_with):
    done = host_with("alpha").command("bench", "--op", "topk_softmax")
    assert done.returncode == 1
    assert done.stdout.count("WRONG") == 3
    assert "topk_softmax is wrong for Qwen3-30B-A3B, 32 tokens: weights" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["bench"], 1, "no backend serves cpu.\nInstalled backends:\n  no_device: there is no"),
        (["bench", "--device", "abacus"], 1, "abacus"),
        (["bench", "--op", "matmul"], 2, "invalid choice: 'matmul'"),
        ([], 2, "usage: llm-kernels"),
    ],
)
def test_a_request_that_cannot_be_met_gets_a_message(host_with, arguments, status, message):
    done = host_with("no_device").command(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
