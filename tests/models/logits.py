"""The engine's logits at every position of a prompt."""

import torch

from examples.engine import Request
from examples.engine.batch import make_batch
from examples.engine.scheduler import Chunk, Sequence, pages_for


@torch.inference_mode()
def all_logits(engine, prompt, adapter=None):
    """A step gives each sequence's last logits, so every prefix goes in as a sequence. They share
    their pages, which a layer writes before it reads them."""
    pages = list(range(pages_for(len(prompt))))
    sequence = Sequence(Request(prompt), engine.adapters[adapter], prompt, pages=pages)
    chunks = [Chunk(sequence, range(i, i + 1)) for i in range(len(prompt))]
    return engine.model(make_batch(chunks, engine.device)).float().cpu()
