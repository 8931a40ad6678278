"""Speed and memory measurements. Run one with `python -m benchmarks.NAME`."""
