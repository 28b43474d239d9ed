"""Chooses the tokens of each step, and hands out the cache's pages. It touches no tensor."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from .request import Request

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(eq=False)
class Sequence:
    """A request in progress."""

    request: Request
    adapter: int  # an index into the LoRA stacks, or -1
    tokens: list[int]  # the prompt, then the output
    cached: int = 0  # how many of the tokens have their keys and values in the cache
    pages: list[int] = field(default_factory=list)


class Chunk(NamedTuple):
    """The positions of a sequence that one step computes. A decode is a chunk of one."""

    sequence: Sequence
    positions: range


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives up its own and is
    computed again later, so the oldest always advances."""

    def __init__(self, pages: int, max_sequences: int, step_tokens: int) -> None:
        self.max_sequences, self.step_tokens = max_sequences, step_tokens
        self.free_pages = list(range(pages))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first, which puts decodes ahead of a prefill

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self.step_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            if self._reserve(sequence):
                end = min(len(sequence.tokens), sequence.cached + budget)
                chunks.append(Chunk(sequence, range(sequence.cached, end)))
                budget -= end - sequence.cached
            else:
                newest = self.running[-1]
                self._release(newest)
                self.waiting.appendleft(newest)
        return chunks

    def advance(self, chunks: list[Chunk], sampled: list[int]) -> list[Request]:
        """Records a step's tokens, and returns the requests that got one."""
        advanced = []
        for (sequence, positions), token in zip(chunks, sampled, strict=True):
            sequence.cached = positions.stop
            if sequence.cached == len(sequence.tokens):  # else more of its prompt is to come
                sequence.tokens.append(token)
                sequence.request.output.append(token)
                advanced.append(sequence.request)
                if sequence.request.finished:
                    self._release(sequence)
        return advanced

    def _admit(self) -> bool:
        has_room = len(self.running) < self.max_sequences
        if admitted := bool(has_room and self.waiting and self._reserve(self.waiting[0])):
            self.running.append(self.waiting.popleft())
        return admitted

    def _reserve(self, sequence: Sequence) -> bool:
        """Takes pages for all its known tokens, or none."""
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if fits := missing <= len(self.free_pages):
            sequence.pages += [self.free_pages.pop() for _ in range(missing)]
        return fits

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.free_pages += sequence.pages
        sequence.pages, sequence.cached = [], 0
