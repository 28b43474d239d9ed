"""Finds the installed backends, loads one per device type, and says why not the others."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint, entry_points

import torch

from kernels_common import SPEC_VERSION, Backend, __version__
from kernels_common._backend import FP8_FORMATS, SettingError

from . import _settings
from ._undo import LEFT_BEHIND, undone_on_failure

FALLBACK_ADVICE = "LLM_KERNELS_FALLBACK=reference runs slow, plain PyTorch where no backend serves."

# Devices that the backend for their type has no code for: why, by type and index.
UNSERVED: dict[str, dict[int, str]] = {}


class NoBackendError(RuntimeError):
    """No loaded backend serves a valid call, or one that was demanded is unusable."""

    __module__ = "llm_kernels"


@dataclass(frozen=True)
class Finding:
    """What became of one installed backend."""

    name: str
    version: str | None
    device_type: str | None = None
    loaded: bool = False
    reason: str | None = None
    _backend: Backend | None = field(default=None, repr=False, compare=False)

    @property
    def details(self) -> str | None:
        """The backend's account of its build, such as the architectures that it has code for."""
        if self._backend is None or self._backend.describe is None:
            return None
        try:
            return self._backend.describe()
        except Exception as error:
            return _failure("describe", error)


def backends() -> tuple[Finding, ...]:
    """Returns a record of each installed backend, in the order they were tried.

    A record has `name`, `version`, `device_type` (None if the backend was not imported), `loaded`,
    `reason` (why it is not loaded, else None) and `details` (its account of its build, or None).

    >>> all(found.loaded or found.reason for found in backends())
    True
    """
    return _FINDINGS


def serving(device: torch.device) -> Backend | None:
    return None if _unserved(device) else SERVING.get(device.type)


def _unserved(device: torch.device) -> str | None:
    reasons = UNSERVED.get(device.type)
    if reasons and device.index is None and device.type != "cpu":
        return reasons.get(torch.get_device_module(device).current_device())
    return reasons.get(device.index or 0) if reasons else None


def explain(device: torch.device | str) -> str:
    """Why no backend serves `device`, and what to do about it."""
    reason = isinstance(device, torch.device) and _unserved(device)
    kind = device if isinstance(device, str) else device.type
    return f"{reason or _list(_FINDINGS)}\n{advice(kind)}"


def advice(device_type: str) -> str:
    lines = []
    extra = _extra_for(device_type)
    if extra and all(found.name != extra for found in _FINDINGS):
        if extra == "cuda" and (torch.version.cuda or "").startswith("12."):
            extra = "cuda12"
        lines.append(f"To install a backend for this device: {_install_command(extra)}")
    lines.append(FALLBACK_ADVICE)
    return "\n".join(lines)


def _list(findings: Iterable[Finding]) -> str:
    lines = [
        f"  {found.name}: {found.reason or f'loaded, for {found.device_type} tensors'}"
        for found in findings
    ]
    return "\n".join(["Installed backends:", *lines]) if lines else "No backend is installed."


def _extra_for(device_type: str) -> str | None:
    if device_type == "cuda":
        return "rocm" if torch.version.hip else "cuda"
    return {"cpu": "cpu", "xpu": "xpu", "npu": "ascend"}.get(device_type)


def _install_command(extra: str) -> str:
    return f"pip install --no-index --find-links WHEEL_FOLDER 'llm-kernels[{extra}]=={__version__}'"


def _failure(step: str, error: BaseException) -> str:
    return f"its {step} failed with {type(error).__name__}: {error}"


def _refusal(backend: Backend, served: dict[str, str]) -> str | None:
    if backend.spec_version != SPEC_VERSION:
        return (
            f"it was built for op spec {backend.spec_version}, but llm-kernels {__version__} has "
            f"spec {SPEC_VERSION}; install the release of the backend that matches"
        )
    problem = backend.probe()
    if problem is None and backend.device_type in LEFT_BEHIND:
        return "a backend that failed to load has left its kernels; set LLM_KERNELS_BACKEND"
    if problem is None and backend.device_type in served:
        return (
            f"{served[backend.device_type]} already serves {backend.device_type} tensors; "
            "choose with LLM_KERNELS_BACKEND"
        )
    return problem


def _try(entry: EntryPoint, served: dict[str, str]) -> Finding:
    found = Finding(entry.name, entry.dist.version if entry.dist else None)
    if _settings.BACKENDS and entry.name not in _settings.BACKENDS:
        return replace(found, reason="LLM_KERNELS_BACKEND leaves it out")
    step = "import"
    try:
        backend = entry.load()
        if not isinstance(backend, Backend):
            raise TypeError(f"{entry.value} is no kernels_common.Backend")
        found = replace(found, device_type=backend.device_type, _backend=backend)
        step = "probe"
        reason = _refusal(backend, served)
        if reason is not None:
            return replace(found, reason=reason)
        step = "load"
        with undone_on_failure(backend.device_type):
            backend.load()
        UNSERVED[backend.device_type] = backend.unserved() if backend.unserved else {}
    except (Exception, SystemExit) as error:
        if isinstance(error, SettingError):
            _settings.PROBLEMS.append(error)
        return replace(found, reason=_failure(step, error))
    served[backend.device_type] = entry.name
    return replace(found, loaded=True)


def _discover() -> tuple[Finding, ...]:
    served: dict[str, str] = {}
    entries = sorted(entry_points(group="llm_kernels.backends"), key=lambda e: (e.name, e.value))
    findings = tuple(_try(entry, served) for entry in entries)
    for name in _settings.BACKENDS:
        if name not in served.values():
            installed = any(found.name == name for found in findings)
            problem = "unusable" if installed else "not installed"
            text = f"LLM_KERNELS_BACKEND demands {name!r}, which is {problem}.\n{_list(findings)}"
            _settings.PROBLEMS.append(NoBackendError(text))
    return findings


_FINDINGS = _discover()

# The loaded backends, by device type.
SERVING = {
    found._backend.device_type: found._backend
    for found in _FINDINGS
    if found.loaded and found._backend
}
FP8_FORMATS.update({kind: b.fp8_dtype for kind, b in SERVING.items() if b.fp8_dtype})
