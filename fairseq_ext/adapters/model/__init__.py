"""fairseq's models and tasks: their wrappers, their checkpoints, and the teacher."""

# ruff: noqa: F401
from .checkpoints import Trained, read_checkpoint, read_raw
from .classes import class_names
from .fingerprints import KEY, changed_dictionaries, fingerprints
from .ngrams import block_repeats
from .speech_encoder import blank_padding, masking_times, reading_layers
from .suitability import check_vocabulary, class_names_of, mismatch, refuse_if_unsuited
from .teacher import Teacher, is_teacher
from .wrappers import (
    communicates,
    has_checkpointed_layers,
    inside_forward,
    replaced,
    uncompiled,
    unwrap,
    weights,
)
