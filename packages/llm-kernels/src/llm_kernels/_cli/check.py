"""Compare every op with its reference on this machine's device, and print a report for a bug."""

import argparse
import json
import sys
from typing import Any

import torch

from kernels_common import Op
from kernels_common._tiers import tiers_of

from .._backends import SERVING
from . import doctor
from .cases import add_op_argument, chosen_ops, model_cases, small_cases
from .devices import DEVICE_HELP, choose_device, name_of

# Decoding, a batch that fills no tile evenly, and prefill: each takes other kernels.
_TOKEN_COUNTS = (1, 37, 512)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=DEVICE_HELP)
    add_op_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    def say(text: str, end: str = "\n") -> None:
        """At once, so that a crash of the driver leaves a report that ends at the op to blame."""
        if not options.json:
            print(text, end=end, flush=True)

    report: dict[str, Any] = dict(
        ok=False, error=None, device=None, ops=[], doctor=doctor.findings()
    )
    say(f"```text\n{doctor.as_text(report['doctor'])}\n")
    try:
        device = choose_device(options.device)
    except RuntimeError as error:
        report["error"] = str(error)
        say(f"Nothing was checked: {error}\n```")
    else:
        report["device"] = f"{SERVING[device.type].name} backend on {device}: {_describe(device)}"
        say(report["device"])
        for op in chosen_ops(options):
            say(op.name.ljust(30), end="")
            report["ops"].append(result := _check_op(op, device))
            say("\n  ".join([_STATES[result["status"]].format_map(result), *result["faults"]]))
        states = [result["status"] for result in report["ops"]]
        report["ok"] = "failed" not in states and "ok" in states
        say(f"{_verdict(states)}.\n```")
        if "failed" in states and not options.json:
            print("Please paste the report above into a bug.", file=sys.stderr)
    if options.json:
        print(json.dumps(report, indent=2))
    return 0 if report["ok"] else 1


_STATES = {"ok": "ok, {cases} cases", "failed": "FAILED", "unserved": "not served"}


def _verdict(states: list[str]) -> str:
    failed, served = states.count("failed"), len(states) - states.count("unserved")
    if not served:
        return "Nothing was checked: the backend serves none of these ops"
    return f"{failed} of {served} ops FAILED" if failed else f"All {served} ops agree"


def _describe(device: torch.device) -> str:
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return str(properties(device)) if properties else name_of(device)


def _check_op(op: Op, device: torch.device) -> dict[str, Any]:
    tiers = tiers_of(op, device.type)
    cases = [*model_cases(op, _TOKEN_COUNTS), *small_cases(op, 37)] if tiers else []
    faults = [f"{case}: {fault}" for case in cases if (fault := case.fault(device))]
    status = "failed" if faults else "ok" if cases else "unserved"
    return dict(name=op.name, tiers=tiers, status=status, cases=len(cases), faults=faults)
