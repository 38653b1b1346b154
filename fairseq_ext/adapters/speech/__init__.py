"""The heads of HuBERT and wav2vec 2.0, run without their [candidates, frames, D] tensors."""

# ruff: noqa: F401
from .hubert import HubertHeads
from .reader import SpeechReader
