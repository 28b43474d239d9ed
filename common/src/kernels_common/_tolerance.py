"""How far a kernel's result may lie from the reference's, on an op's examples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ._examples import Arguments

# The relative error that fp32 arithmetic may gather.
_FP32_NOISE = 1.3e-6
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which every device can copy and compare exactly."""
    return tensor.view(_INTEGERS[tensor.element_size()])


@dataclass(frozen=True)
class Close:
    """A bound on the error of an output whose values are of about unit size.

    Attributes:
        ulps: Relative, in steps of the output's dtype, or of that of the parameter `of`.
        atol_ulps: Absolute, in such steps at 1: for a sum of terms that may each be rounded.
        atol: Absolute.
        share: Of the elements, past the first few, that may differ at all.
    """

    ulps: float = 1
    atol_ulps: float = 0
    atol: float = 1e-5
    of: str = ""
    share: float = 1

    def outliers(self, got: Tensor, want: Tensor, call: Arguments) -> Tensor:
        eps = torch.finfo(call[self.of].dtype if self.of else want.dtype).eps
        rtol, atol = max(self.ulps * eps, _FP32_NOISE), self.atol + self.atol_ulps * eps
        got, want = got.float(), want.float()
        if self.share < 1 and (got != want).sum() > 16 + self.share * want.numel():
            return got != want
        return ~torch.isclose(got, want, rtol, atol, equal_nan=True)


def difference(got: Tensor, want: Tensor, close: Close | None, call: Arguments) -> str | None:
    """Says how two results differ, if they do. With no bound they must have the same bits."""
    got = bits(got).to(want.device).view(got.dtype)
    wrong = close.outliers(got, want, call) if close else bits(got) != bits(want)
    if not wrong.any():
        return None
    place = tuple(wrong.nonzero()[0].tolist())
    values = f"{got[place].item()} for {want[place].item()}"
    return f"{int(wrong.sum())} of {wrong.numel()} differ, first at {list(place)}: {values}"
