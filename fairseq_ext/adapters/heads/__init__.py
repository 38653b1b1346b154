"""Finding a model's head, the placeholder for its logits, and the probe that checks it."""

# ruff: noqa: F401
from .ctc import CtcHead, CtcReader, encoder_ctc_head
from .reader import Head, HeadOptions, HeadReader
