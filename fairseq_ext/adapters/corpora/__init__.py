"""What a task's datasets hold: where each row came from, what it weighs, and its labels."""

# ruff: noqa: F401
from .labels import check_labels
from .marks import Corpora, weights_in_use
from .origins import audio_of, file_name, is_multilingual, is_round_robin, pairs_of
