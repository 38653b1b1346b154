"""fairseq's models and tasks: their wrappers, their checkpoints, and the teacher."""

# ruff: noqa: F401
from .activations import direct_gelu
from .checkpoints import Trained, read_checkpoint, read_raw
from .classes import class_names
from .fingerprints import KEY, PROGRESS, changed_dictionaries, fingerprints
from .masking import SharedMasks, masking_times
from .ngrams import block_repeats
from .recognisers import framing, match_units, store_hubert_encoder
from .speech_encoder import blank_padding, count_layers, reading_layers
from .states import States, watching_states
from .suitability import check_vocabulary, class_names_of, mismatch, refuse_if_unsuited
from .teacher import Teacher, is_teacher
from .wrappers import (
    communicates,
    has_checkpointed_layers,
    inside_forward,
    is_trained,
    replaced,
    uncompiled,
    unwrap,
    weights,
)
