"""Device graphs, on any accelerator that follows torch.cuda's interface."""

import torch


def synchronize(device):
    torch.get_device_module(device).synchronize()


def capture(device, function):
    """Returns a function that replays `function`, and what `function` returned while captured.

    Capturing fails if an op synchronises, and misses a launch that is not on the current stream.
    """
    api = torch.get_device_module(device)
    graph = getattr(api, f"{device.type.upper()}Graph")()
    api.synchronize()
    with api.stream(api.Stream()):
        graph.capture_begin()
        try:
            results = function()
        finally:
            graph.capture_end()
    return graph.replay, results
