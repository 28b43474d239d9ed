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
