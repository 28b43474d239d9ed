"""Top-k selection along the rows of a tile, one round of vector operations for each winner.

The state is two tiles: the scores, and each column's number while it is still in the race. A
column that is out has the score -inf and the number +inf, so it loses even to a true -inf.
"""

import triton.language as tl

from .._launch import piece
from .tiles import lanes


@piece
def start_selection(scores: tl.tensor, eligible: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The state in which only the `eligible` columns run. A NaN score ranks as -inf."""
    numbers = tl.broadcast_to(lanes(scores.shape[1])[None, :], scores.shape)
    scores = tl.where(eligible & (scores > -float("inf")), scores, -float("inf"))
    return scores, tl.where(eligible, numbers, float("inf"))


@piece
def take_best(
    scores: tl.tensor, numbers: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's best column, the lowest among equals: its number, its mask, and the next state."""
    tied = scores == tl.max(scores, 1)[:, None]
    best = tl.min(tl.where(tied, numbers, float("inf")), 1)
    won = numbers == best[:, None]
    return best, won, tl.where(won, -float("inf"), scores), tl.where(won, float("inf"), numbers)


@piece
def drop_groups(
    scores: tl.tensor, numbers: tl.tensor,
    size: tl.tensor, groups: tl.tensor, kept: tl.tensor, by_two: tl.tensor, GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The state in which only each row's `kept` best groups run. With no groups, nothing changes.

    A group is `size` adjacent columns. It is as good as its best score or, `by_two`, its best two.
    """
    owners = tl.floor((numbers + 0.5) / size.to(tl.float32))
    places = tl.broadcast_to(lanes(GROUPS)[None, :], (scores.shape[0], GROUPS))
    merits = tl.zeros(places.shape, tl.float32)
    for group in range(groups):
        number = tl.cast(group, tl.int32).to(tl.float32)
        members = tl.where(owners == number, scores, -float("inf"))
        merit = tl.max(members, 1)
        if by_two:
            _best, _won, others, _numbers = take_best(members, numbers)
            merit += tl.max(others, 1)
        merits = tl.where(places == number, merit[:, None], merits)

    merits, places = start_selection(merits, places < groups.to(tl.float32))
    for _round in range(kept):
        _best, _won, merits, places = take_best(merits, places)
    for _round in range(groups - kept):
        loser, _won, merits, places = take_best(merits, places)
        out = owners == loser[:, None]
        scores, numbers = tl.where(out, -float("inf"), scores), tl.where(out, float("inf"), numbers)
    return scores, numbers
