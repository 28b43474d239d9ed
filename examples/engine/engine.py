"""The loop: schedule, run the model, sample."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

import llm_kernels as K

from .adapter import Adapter
from .batch import Batch, make_batch
from .checkpoint import Checkpoint
from .graphs import DecodeGraphs, capture_for
from .model import Model
from .request import Request, check_integer
from .scheduler import Scheduler, Sequence, pages_for


def default_device() -> torch.device:
    """The accelerator if a backend serves it, else the CPU."""
    served = {backend.device_type for backend in K.backends() if backend.loaded}
    device = torch.accelerator.current_accelerator(check_available=True)
    return device if device and device.type in served else torch.device("cpu")


class Engine:
    """Serves requests for one model and its adapters.

    Args:
        model: A checkpoint's folder, or its name on the Hugging Face hub.
        adapters: PEFT folders or hub names, by the name that requests will use.
        dtype: By default fp32 on the CPU, and elsewhere the checkpoint's.
        cache_tokens: The size of the cache that all sequences share.
        max_sequences: The most sequences in a step.
        step_tokens: The most tokens in a step. A longer prompt is cut into chunks.
        graphs: Whether to decode in CUDA graphs, if the device has them.
    """

    def __init__(
        self,
        model: str | Path,
        adapters: Mapping[str, str | Path] | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        cache_tokens: int = 8192,
        max_sequences: int = 64,
        step_tokens: int = 512,
        graphs: bool = True,
    ) -> None:
        check_integer("cache_tokens", cache_tokens, 1)
        check_integer("max_sequences", max_sequences, 1)
        check_integer("step_tokens", step_tokens, 1)
        self.device = default_device() if device is None else torch.device(device)
        loaded = [Adapter(name, source) for name, source in (adapters or {}).items()]
        self.adapters = {None: -1} | {adapter.name: index for index, adapter in enumerate(loaded)}
        checkpoint = Checkpoint(model, self.device, dtype)
        self.config, self.dtype = checkpoint.config, checkpoint.dtype
        # A request that fits the cache alone can always finish.
        self.max_length = min(self.config.max_length, cache_tokens)
        self.model = Model(checkpoint, loaded, pages_for(cache_tokens), self.max_length)
        self.scheduler = Scheduler(pages_for(cache_tokens), max_sequences, step_tokens)
        self.graphs = None
        if graphs and (capture := capture_for(self.device)):
            max_pages = pages_for(self.max_length)
            self.graphs = DecodeGraphs(
                self._run, capture, self.device, max_sequences, max_pages, bool(loaded)
            )

    def add(self, *requests: Request) -> None:
        """Queues all of the requests, or raises and queues none. It may be called between steps."""
        seen = {each.request for each in (*self.scheduler.running, *self.scheduler.waiting)}
        for request in requests:
            if request in seen or request.output:
                raise ValueError("a request can be added only once")
            seen.add(request)
            check_integer("a token id", max(request.prompt), 0, self.config.vocabulary - 1)
            if request.adapter not in self.adapters:
                known = [name for name in self.adapters if name is not None]
                raise ValueError(f"adapter must be None or one of {known}, got {request.adapter!r}")
            if len(request.prompt) + request.max_new_tokens > self.max_length:
                raise ValueError(
                    f"a prompt of {len(request.prompt)} tokens and {request.max_new_tokens} new "
                    f"ones must fit {self.max_length}, the smaller of cache_tokens and the "
                    "model's max_position_embeddings"
                )
        self.scheduler.waiting += [
            Sequence(request, self.adapters[request.adapter], list(request.prompt))
            for request in requests
        ]

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Runs the model once, and returns the requests whose output grew by a token."""
        if not (chunks := self.scheduler.schedule()):
            return []
        if self.graphs and all(len(chunk.positions) == 1 for chunk in chunks):
            sampled = self.graphs.run(chunks)
        else:
            sampled = self._run(make_batch(chunks, self.device))
        return self.scheduler.advance(chunks, sampled.tolist())

    def generate(self, requests: list[Request]) -> list[list[int]]:
        """Adds the requests, and steps until every request has finished."""
        self.add(*requests)
        while self.busy:
            self.step()
        return [request.output for request in requests]

    def _run(self, batch: Batch) -> Tensor:
        return K.sample(
            self.model(batch), seeds=batch.seeds, offsets=batch.offsets,
            temperature=batch.temperature, top_k=batch.top_k, top_p=batch.top_p, min_p=batch.min_p,
        )  # fmt: skip
