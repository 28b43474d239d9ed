"""Temperature, top-k and top-p, each with a value a row, then one draw. Or the best token.

FlashInfer gets its top-k as one number, which takes its quickest path.
"""

import torch
from torch import Tensor

from kernels_common._examples import Arguments
from kernels_common._ops.sample import drawable, last_kept

from ..peers import imported
from .base import Workload

_ROWS, _VOCABULARY = (1, 32, 256), 151_936
_TOP_P = 0.9


class Sample(Workload):
    name = "sample"
    fields = "rows, vocabulary, temperature, top_k"
    shapes = tuple((rows, _VOCABULARY, 0.7, top_k) for rows in _ROWS for top_k in (0, 50))
    odd_shapes = tuple((rows, _VOCABULARY, 0, 0) for rows in _ROWS)

    def build(self, rows: int, options: Arguments) -> Arguments:
        def each(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.full((rows,), value, dtype=dtype, device=self.data.device)

        self.k, self.greedy = options["top_k"], not options["temperature"]
        call = self.op.example(self.data, rows, per_row=False, logprobs_mode=None) | dict(
            ids=self.data.output(rows, dtype=torch.int64),
            logits=self.data.normal(rows, options["vocabulary"], std=3.0),
            shared_temperature=0.0 if self.greedy else 1.0,
            shared_top_k=0,
            shared_top_p=1.0,
            shared_min_p=0.0,
        )
        if not self.greedy:
            call.update(temperature=each(options["temperature"]), top_p=each(_TOP_P))
            call.update(top_k=each(self.k, torch.int32) if self.k else None)
        return call

    def peer_problem(self, expected: Workload) -> str | None:
        """A peer has its own noise and breaks ties its own way, so any kept logit will do."""
        logits = drawable(self.logits)
        least = logits.amax(1, keepdim=True)
        if not self.greedy:
            top_k = torch.full_like(self.seeds[:, None], self.k)
            scale, top_p = 1 / self.temperature[:, None], self.top_p[:, None] + 0.01
            least, _ = last_kept(logits, scale, top_k, top_p)
        drawn = self.ids.long()[:, None] == torch.arange(logits.size(1), device=logits.device)
        return None if (drawn & (logits >= least)).any(1).all() else "it draws a filtered token"

    def _expect(self, *, greedy: bool) -> None:
        if greedy != self.greedy:
            raise NotImplementedError(f"it is for {'greedy rows' if greedy else 'random draws'}")

    def argmax(self) -> None:
        """What vLLM's sampler calls when all rows are greedy."""
        self._expect(greedy=True)
        torch.argmax(self.logits, 1, out=self.ids)

    def triton(self) -> None:
        self._expect(greedy=False)
        cut = imported("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
        logits = cut(self.logits / self.temperature[:, None], self.top_k, self.top_p, not self.k)
        weights = logits.softmax(1)
        self.ids = weights.div_(torch.empty_like(weights).exponential_()).argmax(1)

    def flashinfer(self) -> None:
        self._expect(greedy=False)
        sampling, noise = imported("flashinfer.sampling"), dict(seed=1, offset=0)
        if self.k:
            logits = self.logits / self.temperature[:, None]
            draw = sampling.top_k_top_p_sampling_from_logits
            self.ids = draw(logits, self.k, self.top_p, **noise)
        else:
            weights = sampling.softmax(self.logits, self.temperature)
            self.ids = sampling.top_p_sampling_from_probs(weights, self.top_p, **noise)
