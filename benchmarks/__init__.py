"""Speed and memory measurements. Run them from the repository root, as `python -m`."""
