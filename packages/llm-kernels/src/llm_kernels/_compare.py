"""Compares an op's results with its reference's."""

import torch
from torch import Tensor

from ._cases import Case
from ._schema import written_positions

# (rtol, atol) for results of about unit size. Ops that are not named here must be exact.
_TOLERANCES: dict[str, tuple[float, float] | None] = {
    # None stands for torch's own, which allow about one rounding in the result's dtype.
    "rotary_embedding": None,
    "topk_softmax": None,
    "topk_sigmoid": None,
    "grouped_topk": None,
    "moe_route": None,
    "moe_sum": None,
    "rms_norm": None,
    "fused_add_rms_norm": None,
    # Two roundings to bf16, which torch's tolerance just allows.
    "silu_and_mul": None,
    "gelu_and_mul": None,
    # Thousands of fp32 products, summed in another order.
    "bgmv_shrink": (1e-4, 1e-4),
    "sgmv_shrink": (1e-4, 1e-4),
    # The low-rank tensor may be rounded to bf16, and the result is.
    "bgmv_expand": (2e-2, 2e-2),
    "sgmv_expand": (2e-2, 2e-2),
    "add_lora": (2e-2, 2e-2),
}


def disagreement(case: Case, device: torch.device, *, reference_on_cpu: bool = False) -> str | None:
    """Runs `case` on the backend and on the reference, and says how they differ, if they do."""
    ours, reference = case.arguments(device), case.arguments(device)
    if reference_on_cpu:
        reference = tuple(map(_on_cpu, reference))
    case.op.overload(*ours)
    case.op.reference(*reference)
    rtol, atol = _TOLERANCES.get(case.op.name, (0.0, 0.0)) or (None, None)
    for i in written_positions(case.op):
        if i >= len(ours) or ours[i] is None:
            continue
        try:
            got, want = _plain(ours[i]), _plain(reference[i])
            torch.testing.assert_close(got.to(want.device), want, rtol=rtol, atol=atol)
        except AssertionError as error:
            return f"{case.op.overload._schema.arguments[i].name}: {' '.join(str(error).split())}"
    return None


def _on_cpu(argument: object) -> object:
    if isinstance(argument, list):
        return [_on_cpu(item) for item in argument]
    return argument.cpu() if isinstance(argument, Tensor) else argument


def _plain(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
