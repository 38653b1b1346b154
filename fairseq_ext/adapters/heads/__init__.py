"""Finding a model's head, the placeholder for its logits, and the probe that checks it."""

# ruff: noqa: F401
from .reader import Head, HeadOptions, HeadReader
