"""Linear layers and experts beside their peers: `python -m benchmarks.products`."""
