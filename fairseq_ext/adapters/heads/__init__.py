"""Running a model with its logits deferred, and lining those up with the batch."""

# ruff: noqa: F401
from .finder import HeadFinder
from .foreign import Call, Result, copied, foreign_heads
from .frames import ctc_heads, encoder_ctc_head
from .head import CtcHead, Head, Views
from .report import NO_PROJECTION, HeadReport
from .runner import Plan, Runner
from .tokens import token_heads
