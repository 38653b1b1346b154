"""Runnable recipes. Run each from the repository's root, as `python -m examples.<name>...`."""
