"""Turns the tensors of a quantised checkpoint into the weights of `linear` and `moe_experts`."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, float32, int32, uint8

from .._checks import FLOATS, Arg, join, refuse
from .._weights import BLOCK, ONE_GROUP, RUN, Weight, pack, pieces, to_runs, unpack
from .fp8 import FMAX

__all__ = ["PackedWeight", "pack_awq", "pack_fp8", "pack_gptq", "pack_mxfp4"]

_ROW_BYTES = 16  # tiled kernels need rows that start on a multiple of this
_ONES, _EIGHTS = 0x11111111, -0x77777778  # words of eight such nibbles

Format = Literal["fp8", "int4", "mxfp4"]
Reader = Callable[[slice, slice], Tensor]  # the nibbles of some experts and rows, by column


class PackedWeight:
    """A quantised weight, which only the `pack_*` functions make.

    Its layout is private and may change in any release, so it cannot be pickled or saved. Keep the
    checkpoint, and pack it on loading.

    >>> weight = pack_fp8(torch.ones(8, 16).to(torch.float8_e4m3fn), torch.tensor(0.5))
    >>> weight, weight.nbytes, weight.dequantize()[0, :2]
    (PackedWeight(fp8, [8, 16], device=cpu), 132, tensor([0.5000, 0.5000]))
    """

    _format: Format
    _shape: tuple[int, ...]
    _parts: tuple[Any, ...]  # the fields of a Weight that the format's ops take

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("a PackedWeight comes from pack_awq, pack_gptq, pack_fp8 or pack_mxfp4")

    @property
    def shape(self) -> torch.Size:
        """`[out, in]` or `[experts, out, in]`."""
        return torch.Size(self._shape)

    @property
    def device(self) -> torch.device:
        device: torch.device = self._parts[0].device
        return device

    @property
    def nbytes(self) -> int:
        """The bytes of its codes, scales, zero points and order."""
        return sum(_distinct(part).nbytes for part in self._parts if isinstance(part, Tensor))

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "PackedWeight":
        """The same weight on `device`. It shares this one's memory if that is there already."""
        if not isinstance(device, torch.device | str | int):
            refuse("PackedWeight.to", "device", "be a device", repr(device))

        def moved(tensor: Tensor) -> Tensor:
            if tensor.dtype in FMAX:
                codes = tensor.view(uint8).to(device, non_blocking=non_blocking)
                return _aligned_rows(codes).view(tensor.dtype)
            return _distinct(tensor).to(device, non_blocking=non_blocking).expand(tensor.shape)

        return self._map(moved)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the values as a plain tensor of `shape`.

        The default dtype is that of the scales for int4, float32 for fp8 and bfloat16 for mxfp4.
        """
        if dtype is None:
            dtype = torch.bfloat16 if self._format == "mxfp4" else self._parts[1].dtype
        if dtype not in (*FLOATS, torch.float64):
            expectation = "be torch.float16, bfloat16, float32 or float64"
            refuse("PackedWeight.dequantize", "dtype", expectation, repr(dtype))
        result = torch.empty(self._shape, dtype=dtype, device=self.device)
        weight, stack = Weight(*self._parts), result
        if result.dim() == 2:
            weight, stack = weight.experts(None), result[None]
        for experts, rows in pieces(*stack.shape) if _has_values(result) else ():
            part = weight.experts(experts)
            values = part.values(rows, stack.shape[-1])
            if part.order is not None:
                values = values.gather(-1, part.order.argsort()[:, None].expand(values.shape))
            stack[experts, rows] = values
        return result

    def __repr__(self) -> str:
        return f"PackedWeight({self._format}, {list(self._shape)}, device={self.device})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a PackedWeight cannot be pickled or saved, as its layout may change in any release. "
            "Keep the checkpoint's tensors, and pack them on loading."
        )

    def __copy__(self) -> "PackedWeight":
        return self._map(lambda tensor: tensor)

    def __deepcopy__(self, memo: object) -> "PackedWeight":
        def copied(tensor: Tensor) -> Tensor:
            if tensor.dtype in FMAX:
                return _aligned_rows(tensor.view(uint8).clone()).view(tensor.dtype)
            return _distinct(tensor).clone().expand(tensor.shape)

        return self._map(copied)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        parts = (change(part) if isinstance(part, Tensor) else part for part in self._parts)
        return _packed(self._format, self._shape, *parts)


def _packed(format: Format, shape: Sequence[int], *parts: Any) -> PackedWeight:
    weight = object.__new__(PackedWeight)
    weight._format, weight._shape, weight._parts = format, tuple(shape), parts
    return weight


def pack_awq(
    qweight: Tensor, scales: Tensor, zeros: Tensor, *, group_size: int | None = None
) -> PackedWeight:
    """Packs a 4-bit AWQ weight, as `awq_dequantize` takes it. Its value is `(q - zero) * scale`.

    Every tensor may have a leading dimension of experts.

    Args:
        qweight: int32 `[in, out / 8]`.
        scales: `[groups, out]` of any float type.
        zeros: int32 `[groups, out / 8]`.
        group_size: A power of two from 32 up, or -1 for the whole column. The last group may be
            partial. By default it is the one such size that gives `groups`.

    >>> words = torch.full((8, 1), 0x76543210, dtype=torch.int32)
    >>> pack_awq(words, torch.ones(1, 8), words[:1] * 0).dequantize()[:, 0]
    tensor([0., 4., 1., 5., 2., 6., 3., 7.])
    """
    check = _Checkpoint("pack_awq", "qweight", qweight, (int32,), "in", "out / 8")
    columns, rows = qweight.shape[-2], 8 * qweight.shape[-1]
    check.sizes(rows, columns)
    check.tensor("scales", scales, FLOATS, "groups", rows)
    groups = scales.shape[-2]
    check.tensor("zeros", zeros, (int32,), groups, rows // 8)
    shift = _group_shift(check.op, columns, groups, group_size)

    def by_row(words: Tensor) -> Tensor:
        """Output `2 * j + h` of eight is nibble `4 * h + j` of their word."""
        nibbles: Tensor = unpack(words.mT).unflatten(-1, (words.shape[-2], 2, 4))
        return nibbles.transpose(-3, -1).flatten(-4, -2)

    def read(experts: slice, band: slice) -> Tensor:
        return by_row(_stack(qweight)[experts, :, band.start // 8 : band.stop // 8])

    codes = _runs(read, qweight, check.experts, rows, columns)
    return _int4(codes, columns, scales, pack(by_row(zeros).mT), None, shift)


def pack_gptq(
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    *,
    group_size: int | None = None,
    checkpoint_format: Literal["gptq", "gptq_v2", "compressed-tensors"] = "gptq",
) -> PackedWeight:
    """Packs a 4-bit GPTQ or compressed-tensors weight. Its value is `(q - zero) * scale`.

    Every tensor may have a leading dimension of experts.

    Args:
        qweight: int32 `[in / 8, out]`.
        scales: `[groups, out]` of any float type.
        zeros: int32 `[groups, out / 8]`. With None, every zero point is 8.
        g_idx: `[in]`: each input channel's group, for act-order. Every group but the last must have
            `group_size` channels.
        group_size: As for `pack_awq`.
        checkpoint_format: "gptq" stores each zero point less 1, and "gptq_v2" as it is.
            "compressed-tensors" takes `weight_packed`, `weight_scale`, `weight_zero_point` and
            `weight_g_idx`, whose first three are the transposes of "gptq_v2"'s.

    >>> words = torch.full((1, 8), 0x76543210, dtype=torch.int32)
    >>> pack_gptq(words, torch.ones(1, 8), words[:, :1] * 0).dequantize()[0]
    tensor([-1.,  0.,  1.,  2.,  3.,  4.,  5.,  6.])
    """
    op = "pack_gptq"
    if checkpoint_format not in ("gptq", "gptq_v2", "compressed-tensors"):
        expectation = "be 'gptq', 'gptq_v2' or 'compressed-tensors'"
        refuse(op, "checkpoint_format", expectation, repr(checkpoint_format))
    transposed = checkpoint_format == "compressed-tensors"

    def as_stored(first: Any, second: Any) -> tuple[Any, Any]:
        return (second, first) if transposed else (first, second)

    check = _Checkpoint(op, "qweight", qweight, (int32,), *as_stored("in / 8", "out"))
    words, rows = as_stored(*qweight.shape[-2:])
    columns = 8 * words
    check.sizes(rows, columns)
    check.tensor("scales", scales, FLOATS, *as_stored("groups", rows))
    groups = scales.shape[-1 if transposed else -2]
    if zeros is not None:
        check.tensor("zeros", zeros, (int32,), *as_stored(groups, rows // 8))
    if g_idx is not None:
        check.tensor("g_idx", g_idx, (int32, torch.int64), columns)
    shift = _group_shift(op, columns, groups, group_size, g_idx is not None)
    order = None if g_idx is None else _order(g_idx, shift)

    if transposed:
        qweight, scales, zeros = qweight.mT, scales.mT, None if zeros is None else zeros.mT
    if zeros is not None and checkpoint_format == "gptq":
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
        zeros = zeros + _ONES

    def read(experts: slice, band: slice) -> Tensor:
        nibbles = unpack(_stack(qweight)[experts, :, band].mT)
        if order is None:
            return nibbles
        return nibbles.gather(-1, order.view(-1, 1, columns)[experts].long().expand(nibbles.shape))

    codes = _runs(read, qweight, check.experts, rows, columns)
    return _int4(codes, columns, scales, zeros, order, shift)


def pack_fp8(
    codes: Tensor, scales: Tensor, *, block: tuple[int, int] | None = None
) -> PackedWeight:
    """Packs an fp8 weight. Its value is `code * scale`.

    The result shares the memory of `codes`, unless their rows do not start on 16 bytes.

    Args:
        codes: float8_e4m3fn or float8_e4m3fnuz `[out, in]` or `[experts, out, in]`.
        scales: Of any float type: one element, or `[out]` or `[out, 1]`. Experts may share one
            element, or have any of those behind their leading dimension.
        block: `(128, 128)`, for scales `[out / 128, in / 128]`. Both sizes are rounded up.

    >>> codes = torch.ones(8, 136).to(torch.float8_e4m3fn)
    >>> pack_fp8(codes, torch.tensor([[2.0, 3.0]]), block=(128, 128)).dequantize()[0, 127:129]
    tensor([2., 3.])
    """
    check = _Checkpoint("pack_fp8", "codes", codes, tuple(FMAX), "out", "in")
    experts, (rows, columns) = check.experts, codes.shape[-2:]
    check.sizes(rows, columns)
    if block is not None:
        if tuple(block) != (BLOCK, BLOCK):
            refuse(check.op, "block", f"be None or ({BLOCK}, {BLOCK})", block)
        check.tensor("scales", scales, FLOATS, -(-rows // BLOCK), -(-columns // BLOCK))
        scales = _copy(scales, float32)
    else:
        arg = check.kind("scales", scales, FLOATS)
        ends = [(), (1,), (1, 1), (rows,), (rows, 1)]
        if scales.numel() != 1 and scales.shape not in [(*experts, *end) for end in ends]:
            each = f"one for each of {experts[0]} experts, " if experts else ""
            expectation = f"have one element, {each}or shape {[*experts, rows]}, without block"
            arg.refuse(expectation, f"shape {list(scales.shape)}")
        shape = (1,) if scales.numel() == 1 else (*experts, scales.shape[len(experts) :].numel())
        scales = _copy(scales, float32).view(shape).expand(*experts, rows)
    aligned = _aligned_rows(codes.detach().view(uint8)).view(codes.dtype)
    return _packed("fp8", codes.shape, aligned, scales)


def pack_mxfp4(blocks: Tensor, scales: Tensor) -> PackedWeight:
    """Packs an mxfp4 weight, as gpt-oss stores it. Its value is `e2m1(code) * 2 ** (scale - 127)`.

    Both tensors may have a leading dimension of experts.

    Args:
        blocks: uint8 `[out, in / 32, 16]`. A byte's low nibble is the first of its two codes.
        scales: uint8 `[out, in / 32]`. 255 stands for NaN.

    >>> blocks = torch.full((8, 1, 16), 0xF1, dtype=torch.uint8)
    >>> pack_mxfp4(blocks, torch.full((8, 1), 128, dtype=torch.uint8)).dequantize()[0, :2].tolist()
    [1.0, -12.0]
    """
    check = _Checkpoint("pack_mxfp4", "blocks", blocks, (uint8,), "out", "in / 32", RUN // 2)
    rows, runs = blocks.shape[-3:-1]
    check.sizes(rows, RUN * runs)
    check.tensor("scales", scales, (uint8,), rows, runs)
    stack = blocks if check.experts else blocks[None]

    def read(experts: slice, band: slice) -> Tensor:
        return unpack(stack[experts, band]).flatten(2)

    codes = _runs(read, blocks, check.experts, rows, RUN * runs)
    return _packed("mxfp4", (*check.experts, rows, RUN * runs), codes, _copy(scales.mT))


class _Checkpoint:
    """Checks a packer's tensors against its first, which gives the device and the experts."""

    def __init__(
        self, op: str, name: str, first: Tensor, dtypes: Sequence[torch.dtype], *shape: int | str
    ) -> None:
        self.op, self._first = op, Arg(op, name, first, False)
        self.kind(name, first, dtypes)
        self.experts = tuple(first.shape[: -len(shape)])
        if len(self.experts) > 1 or not _fits(first, (*self.experts, *shape)):
            expectation = join("have shape ", shape, " or ", ("experts", *shape))
            self._first.refuse(expectation, f"shape {list(first.shape)}")

    def sizes(self, rows: int, columns: int) -> None:
        if rows % 8 or columns % 8:
            self._first.refuse("have multiples of 8 for out and in", f"{rows} and {columns}")

    def kind(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> Arg:
        arg, first = Arg(self.op, name, tensor, False), self._first
        if tensor.device != first.tensor.device:
            arg.refuse(f"be on the device of {first.name()} ({first.tensor.device})", tensor.device)
        if tensor.dtype not in dtypes:
            *others, last = map(join, dtypes)
            choices = f"{', '.join(others)} or {last}" if others else last
            arg.refuse(f"have dtype {choices}", join(tensor.dtype))
        return arg

    def tensor(
        self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], *shape: int | str
    ) -> None:
        arg, shape = self.kind(name, tensor, dtypes), (*self.experts, *shape)
        if not _fits(tensor, shape):
            arg.refuse(join("have shape ", shape), f"shape {list(tensor.shape)}")


def _fits(tensor: Tensor, shape: Sequence[int | str]) -> bool:
    """A name stands for any size."""
    pairs = zip(shape, tensor.shape, strict=False)
    return tensor.dim() == len(shape) and all(isinstance(a, str) or a == b for a, b in pairs)


_UNEVEN = (
    "Act-order groups are uneven in a weight that was cut along its inputs, as a row-parallel "
    "shard is: pack the whole weight, or cut it along its outputs"
)


def _group_shift(
    op: str, columns: int, groups: int, size: int | None, act_order: bool = False
) -> int:
    shifts = range(ONE_GROUP, RUN.bit_length() - 2, -1)
    expectation = f"have a group for each 32, 64, 128, ... or all of the {columns} inputs"
    if size is not None and isinstance(size, Integral) and (size == -1 or size >= max(columns, 1)):
        shifts, expectation = shifts[:1], "have one group"
    elif size is not None:
        if not isinstance(size, Integral) or size < RUN or size & (size - 1):
            refuse(op, "group_size", f"be a power of two from {RUN} up, or -1", repr(size))
        shift = int(size).bit_length() - 1
        shifts, expectation = range(shift, shift + 1), f"have {-(-columns // size)} groups"
    fitting = [s for s in shifts if -(-columns >> s) == groups or (columns, groups) == (0, 1)]
    if not fitting:
        refuse(op, "scales", expectation, f"{groups} groups. {_UNEVEN}" if act_order else groups)
    return fitting[0]


def _order(g_idx: Tensor, shift: int) -> Tensor | None:
    """The channels sorted by group, unless they are so already."""
    groups, order = g_idx.sort(stable=True)
    if g_idx.is_meta:
        return order.int()
    even = torch.arange(g_idx.shape[-1], device=g_idx.device) >> shift
    if (g_idx == even).all():
        return None
    if (groups != even).any():
        size = min(1 << shift, len(even))
        expectation = f"put {size} channels into each group but the last"
        refuse("pack_gptq", "g_idx", expectation, f"uneven groups. {_UNEVEN}")
    return order.int().contiguous()


def _runs(read: Reader, like: Tensor, experts: Sequence[int], rows: int, columns: int) -> Tensor:
    codes = like.new_empty(*experts, rows, -(-columns // RUN) * 4, dtype=int32)
    stack = _stack(codes)
    for piece in pieces(len(stack), rows, columns) if _has_values(codes) else ():
        stack[piece] = to_runs(read(*piece))
    return codes


def _int4(
    codes: Tensor,
    columns: int,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    shift: int,
) -> PackedWeight:
    groups = -(-columns >> shift)
    if zeros is not None:
        # Symmetric checkpoints store their zero points too. Kernels are quicker without.
        symmetric = not zeros.is_meta and bool((zeros == _EIGHTS).all())
        zeros = None if symmetric else _copy(zeros[..., :groups, :])
    shape = (*codes.shape[:-1], columns)
    return _packed("int4", shape, codes, _copy(scales[..., :groups, :]), zeros, order, shift)


def _has_values(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_meta


def _stack(matrices: Tensor) -> Tensor:
    return matrices if matrices.dim() == 3 else matrices[None]


def _copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, and in memory of its own: a view would keep the whole checkpoint alive."""
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor.detach())


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` made."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _aligned_rows(codes: Tensor) -> Tensor:
    *outer, columns = codes.shape
    steps = (codes.data_ptr(), *codes.stride()[:-1])
    if codes.stride(-1) == 1 and not any(step % _ROW_BYTES for step in steps):
        return codes
    return codes.new_zeros(*outer, columns + -columns % _ROW_BYTES)[..., :columns].copy_(codes)
