"""Compare every op with its reference on this machine's device, and print a report for a bug."""

import argparse
import sys

import torch

from kernels_common import OPS

from .._backends import SERVING
from .._cases import Case, cases
from .._compare import disagreement
from . import doctor
from .devices import DEVICE_HELP, choose_device, name_of

# Decoding, a batch that fills no tile evenly, and prefill: each takes other kernels.
_TOKEN_COUNTS = (1, 37, 512)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=DEVICE_HELP)


def run(options: argparse.Namespace) -> int:
    # Line by line, so that a crash of the driver leaves a report that ends at the op to blame.
    print("```text", doctor.as_text(doctor.findings()), "", sep="\n", flush=True)
    try:
        device = choose_device(options.device)
    except RuntimeError as error:
        print(f"Nothing was checked: {error}\n```")
        return 1
    print(f"{SERVING[device.type].name} backend on {device}: {_describe(device)}")
    failed = [name for name in OPS if not _check_op(name, device)]
    verdict = f"{len(failed)} of {len(OPS)} ops FAILED" if failed else f"All {len(OPS)} ops agree"
    print(f"{verdict}.\n```", flush=True)
    if failed:
        print("Please paste the report above into a bug.", file=sys.stderr)
    return 1 if failed else 0


def _describe(device: torch.device) -> str:
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return str(properties(device)) if properties else name_of(device)


def _check_op(name: str, device: torch.device) -> bool:
    print(name.ljust(2 + max(map(len, OPS))), end="", flush=True)
    chosen = [case for case in cases(_TOKEN_COUNTS) if case.op.name == name]
    faults = [f"  {case.shape}: {fault}" for case in chosen if (fault := _fault(case, device))]
    print("FAILED" if faults else f"ok, {len(chosen)} shapes", *faults, sep="\n", flush=True)
    return not faults


def _fault(case: Case, device: torch.device) -> str | None:
    try:
        # On an untried device, torch's own kernels would be as much in doubt as ours.
        return disagreement(case, device, reference_on_cpu=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
