"""The draw of vLLM's sampler. vLLM keeps penalties, biases and log-probabilities."""

from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch import Tensor

from kernels_common._ops.sample import MAX_VOCABULARY, sample

from .routing import report_left, report_run

_Base: Any = import_module("vllm.v1.worker.gpu.sample.sampler").Sampler


class LlmKernelsSampler(_Base):  # type: ignore[misc]
    _has_processors: Any  # for each request, whether more than our settings changes its logits

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        # vLLM keeps one flag for its filters and its processors, so the filters join it afterwards.
        states = self.sampling_states
        states.masks_logits = lambda index: False
        try:
            super().add_request(req_idx, sampling_params)
        finally:
            del states.masks_logits
        self._has_processors[req_idx] = self.may_mask_logits[req_idx]
        self.may_mask_logits[req_idx] |= states.masks_logits(req_idx)

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: Any,
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: Any,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        report_run("sampling")
        states, pos = self.sampling_states, pos.long()

        def setting(state: Any, neutral: float | None = None) -> Any:
            """A number where all requests agree, which saves a gather."""
            values = state.np[idx_mapping_np]
            if len(values) == 0 or (values != values[0]).any():
                return state.gpu[expanded_idx_mapping]
            return None if values[0] == neutral else values[0].item()

        temperature, min_p = setting(states.temperature), None
        is_greedy = not isinstance(temperature, Tensor) and temperature == 0
        if self._has_processors[idx_mapping_np].any():
            logits = self.apply_sampling_params(
                *(logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, input_ids),
                *(expanded_local_pos, seq_lens_upper_bound_np),
                skip_top_k_top_p=True,
            )
            # vLLM has now applied the temperature, and min-p.
            warm = temperature > 0
            temperature = warm.float() if isinstance(warm, Tensor) else float(warm)
        else:
            min_p = setting(states.min_p, 0)
        sampled = sample(
            logits,
            seeds=pos if is_greedy else states.seeds.gpu[expanded_idx_mapping],
            offsets=pos,
            temperature=temperature,
            top_k=setting(states.top_k, states.vocab_size),
            top_p=setting(states.top_p, 1),
            min_p=min_p,
        )
        return sampled, logits


@cache
def follow_samplers() -> None:
    """vLLM makes its sampler once the model is loaded."""
    theirs = _Base.__init__

    @wraps(theirs)
    def initialise(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        theirs(self, vllm_config, *args, **kwargs)
        obstacles = {
            f"its sampler is {type(self).__name__}": type(self) is not _Base,
            "tokens are drafted": vllm_config.speculative_config is not None,
            "the filtered logits are asked for": (
                self.logprobs_mode.startswith("processed") or self.return_sampling_mask
            ),
            "noise in fp64 is asked for": self.use_fp64_gumbel,
            "the vocabulary is too large": self.sampling_states.vocab_size > MAX_VOCABULARY,
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            report_left("sampling", reason)
        else:
            self.__class__, self._has_processors = LlmKernelsSampler, self.may_mask_logits.copy()

    _Base.__init__ = initialise
