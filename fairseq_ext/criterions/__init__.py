"""The registered criterions, and the base on which to write more."""

from ..adapters.corpora import Corpora, audio_of, file_name
from ..adapters.heads import CtcHead, Head
from ..adapters.model import Teacher, check_vocabulary, class_names, count_layers, keeping_layers
from ..adapters.protocols import Model, Sample, Task
from ..adapters.trainer import Noise, Step, apply_patches
from ._base import Criterion, CriterionConfig

# isort: split
# The built-in criterions import the names above from here, as a user's would.
from . import _contrastive, _fused_names, _pretraining, _registered, _weighted_model_loss  # noqa: F401

__all__ = [
    "Corpora",
    "Criterion",
    "CriterionConfig",
    "CtcHead",
    "Head",
    "Model",
    "Noise",
    "Sample",
    "Step",
    "Task",
    "Teacher",
    "audio_of",
    "check_vocabulary",
    "class_names",
    "count_layers",
    "file_name",
    "keeping_layers",
]

apply_patches()
_fused_names.follow_registrations()
