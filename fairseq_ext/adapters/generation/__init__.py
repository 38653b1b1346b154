"""Whole sentences from an encoder-decoder: searched for, sampled, scored and spelled."""

# ruff: noqa: F401
from .references import Excerpt, References
from .sampling import sample_targets
from .scoring import with_targets
from .search import best_targets
from .spelling import JOININGS, Speller, job_speller
from .suitability import models_in, refines, refuse_if_cannot_generate
from .targets import Reference, dictionary_of, references_of, tag_length, tagged_language
