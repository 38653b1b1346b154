"""Finding a model's head, and lining it up with the batch."""

# ruff: noqa: F401
from .ctc import CtcHead, CtcReader, encoder_ctc_head
from .finder import HeadFinder
from .head import Head
from .reader import HeadOptions, HeadReader
from .report import NO_PROJECTION, HeadReport
