"""Which corpus and which line each row of a batch came from, and so what it weighs."""

# ruff: noqa: F401
from .marks import Corpora
