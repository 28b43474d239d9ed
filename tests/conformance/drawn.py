"""A rig whose shapes, dtypes, layouts and index values are drawn by hypothesis."""

import math

import hypothesis
import torch
from hypothesis import strategies as st

from .cases import FLOATS, INDEX_TYPES, INF, NAN, hostile_indices, ladder
from .layouts import BARE, DENSE, Nesting
from .rig import Rig

ODD_FLOATS = (NAN, INF, -INF, 0.0, -0.0)


class DrawnRig(Rig):
    """Bulk data comes from the rig's pools, by a drawn seed."""

    def __init__(self, device, data, longest, elements):
        """No size is above `longest`, and no product of sizes drawn together above `elements`."""
        self.draw, self.longest, self.elements = data.draw, longest, elements
        super().__init__(device, seed=self.between(0, 2**16))

    def note(self, call, *details):
        super().note(call, *details)
        hypothesis.note(self.last_call)

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def flag(self):
        return self.pick(False, True)

    def maybe(self, value):
        return self.pick(value, None)

    def float_type(self):
        return self.pick(*FLOATS)

    def index_type(self):
        return self.pick(*INDEX_TYPES)

    def size(self, low=1, high=math.inf):
        """Every magnitude is as likely. Many are beside a power of two, or a multiple of 8."""
        high = max(low, min(high, self.longest))
        rung = self.pick(*(size for size in ladder(max(high, 1), steps=(1, 8)) if size >= low))
        size = self.pick(rung, rung - rung % 8 or rung, None) or self.between(low, rung)
        return min(max(size, low), high)

    def sizes(self, *ranges):
        """A size in each (low, high), drawn in any order so that any can be the long one."""
        sizes = [low for low, _ in ranges]
        for place in self.draw(st.permutations(range(len(ranges)))):
            others = math.prod(max(size, 1) for size in sizes[:place] + sizes[place + 1 :])
            low, high = ranges[place]
            sizes[place] = self.size(low, min(high, self.elements // others))
        return sizes

    def divisor(self, number):
        return self.pick(*(each for each in range(1, number + 1) if number % each == 0))

    def factors(self, number, count):
        """`count` sizes whose product is `number`."""
        if count == 1:
            return [number]
        first = self.divisor(max(number, 1))
        return [first, *self.factors(number // first, count - 1)]

    def plant(self, tensor, values):
        """Puts a few of `values` into a contiguous tensor, anywhere."""
        if tensor.numel():
            places = st.integers(0, tensor.numel() - 1)
            for place, value in self.draw(st.lists(st.tuples(places, values), max_size=4)):
                tensor.view(-1)[place] = self.tensor(value, tensor.dtype)
        return tensor

    def floats(self, *shape, dtype=None, std=1.0):
        """Normal data, in some examples with a few zeros and values that are not finite."""
        values = self.normal(*shape, dtype=dtype or self.float_type(), std=std)
        return self.plant(values, st.sampled_from(ODD_FLOATS)) if self.pick(0, 0, 1) else values

    def hostile(self, values, limit):
        """Leaves `values` as they are, or replaces a few or a third with ones out of range."""
        match self.pick("few", "none", "third"):
            case "few":
                info, known = torch.iinfo(values.dtype), hostile_indices(limit, values.dtype)
                return self.plant(values, st.sampled_from(known) | st.integers(info.min, info.max))
            case "third":
                return self.spoil(values, limit)
        return values

    def indices(self, limit, *shape):
        """Indices into `limit` things, spread over all or crowded into the last ones."""
        top = max(limit, 1)
        low = self.pick(0, 0, None)
        low = top - self.size(1, top) if low is None else low
        return self.hostile(self.integers(low, top, *shape, dtype=self.index_type()), limit)

    def choose_layouts(self, args):
        """A fast path needs every tensor aligned, and its check shows best if just one is not."""
        everyone = range(len(args))
        awkward = self.pick((), None, [self.pick(*everyone)], everyone)
        if awkward is None:
            return [BARE] * len(args)
        return [self._layout(arg, position in awkward) for position, arg in enumerate(args)]

    def _layout(self, arg, awkward):
        if not awkward and self.flag():
            return DENSE
        item_size, order = arg.values.element_size(), list(reversed(range(arg.values.dim())))
        unit = 1 if awkward else 16 // item_size
        shift = self.between(0, 17) * unit * item_size
        if arg.strides == "dense":
            return Nesting(tuple(order), (0,) * len(order), shift=shift)
        fixed = 0 if awkward and arg.strides == "any" else 1  # the last stride, if it must be 1
        order[fixed:] = self.draw(st.permutations(order[fixed:]))
        most = [0 if fixed else 2, *[9 if awkward else 2] * len(order)]
        gaps = [self.between(0, most[depth]) * unit for depth in range(len(order))]
        return Nesting(tuple(order), tuple(gaps), unit, shift)
