"""Device graphs, on any accelerator that has them."""

import torch


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream is being captured."""
    probe = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return probe is not None and bool(probe())
