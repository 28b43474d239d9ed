"""Show what is installed, which backends were chosen and why not the rest, and try a call."""

import argparse
import json
import os
import platform
from collections.abc import Iterator
from importlib import metadata, util
from itertools import count
from textwrap import fill
from typing import Any

import torch

from kernels_common import ALL_OPS, SPEC_VERSION
from kernels_common._tiers import tiers_of

from .. import __version__, backends
from .._backends import UNSERVED, Finding, advice
from .._settings import PROBLEMS
from .cases import small_cases
from .devices import name_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(options: argparse.Namespace) -> int:
    report = findings()
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    return 0 if report["ok"] else 1


def findings() -> dict[str, Any]:
    found = [_backend(finding) for finding in backends()]
    ok = any(backend["smoke_call"] == "ok" for backend in found)
    accelerator = torch.accelerator.current_accelerator()
    return {
        "ok": ok and not PROBLEMS,
        "problems": [str(problem) for problem in PROBLEMS],
        "version": __version__,
        "spec_version": SPEC_VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": str(torch.__version__),
        "environment": {
            name: value for name, value in os.environ.items() if name.startswith("LLM_KERNELS_")
        },
        "kernels_name": _owner_of_kernels(),
        "backends": found,
        "advice": None if ok else advice(accelerator.type if accelerator else "cpu"),
    }


def _backend(finding: Finding) -> dict[str, Any]:
    fields = ("name", "version", "device_type", "loaded", "reason", "details")
    report = {field: getattr(finding, field) for field in fields}
    report.update(device=None, smoke_call=None, tiers=None, unserved=None)
    if finding.loaded and finding.device_type:
        try:
            reasons = UNSERVED[finding.device_type]
            report["unserved"] = "; ".join(reasons.values()) or None
            first = next(index for index in count() if index not in reasons)
            device = torch.device(
                f"{finding.device_type}:{first}" if reasons else finding.device_type
            )
            report["device"] = name_of(device)
            report["tiers"] = tiers = {n: tiers_of(op, device.type) for n, op in ALL_OPS.items()}
            # Of the ops with a kernel, else of the composites.
            name = min(
                tiers, key=lambda name: (tiers[name] in ([], ["composite"]), not tiers[name])
            )
            report["smoke_call"] = next(small_cases(ALL_OPS[name], 1)).fault(device) or "ok"
        except Exception as error:
            report["smoke_call"] = f"{type(error).__name__}: {error}"
    return report


def _owner_of_kernels() -> dict[str, Any] | None:
    """What `import kernels` would give, found without importing it."""
    spec = util.find_spec("kernels")
    if spec is None or spec.origin is None:
        return None
    try:
        distribution = metadata.distribution("kernels")
    except metadata.PackageNotFoundError:
        return {"ours": False, "version": None, "path": spec.origin}
    ours = any(need.startswith("llm-kernels") for need in distribution.requires or ())
    return {"ours": ours, "version": distribution.version, "path": spec.origin}


def as_text(report: dict[str, Any]) -> str:
    lines = [
        f"llm-kernels {report['version']} (op spec {report['spec_version']})",
        f"torch {report['torch']}, Python {report['python']}, {report['platform']}",
        *(f"{name}={value}" for name, value in report["environment"].items()),
        f"`import kernels` {_kernels_text(report['kernels_name'])}",
        "",
    ]
    for backend in report["backends"]:
        state = f"serves {backend['device_type']} tensors" if backend["loaded"] else "not loaded"
        lines.append(f"{backend['name']} {backend['version']}: {state}")
        for field in ("reason", "details", "device", "unserved", "smoke_call"):
            if backend[field]:
                lines.append(f"  {field.replace('_', ' ')}: {backend[field]}")
        lines += _tiers_text(backend["tiers"] or {})
    lines += (f"`import llm_kernels` fails: {problem}" for problem in report["problems"])
    if report["advice"]:
        lines.append("No backend can run." if report["backends"] else "No backend is installed.")
        lines.append(report["advice"])
    return "\n".join(lines)


def _tiers_text(tiers: dict[str, list[str]]) -> Iterator[str]:
    """The ops, by the first tier that may serve them."""
    for tier in ("tuned", "native", "composite", "not served"):
        if names := [name for name, found in tiers.items() if [*found, "not served"][0] == tier]:
            yield fill(f"  {tier}: {', '.join(names)}", 100, subsequent_indent="    ")


def _kernels_text(owner: dict[str, Any] | None) -> str:
    if owner is None:
        return "finds nothing; use `import llm_kernels`"
    if owner["ours"]:
        return f"gives this library's short name, version {owner['version']}"
    return f"gives another package ({owner['path']}); use `import llm_kernels`"
