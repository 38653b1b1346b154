"""The registered criterions, and the base on which to write more."""

from ..adapters.corpora import Corpora
from ..adapters.heads import CtcHead, Head
from ..adapters.model import Teacher, check_vocabulary, class_names
from ..adapters.protocols import Model, Sample, Task
from ..adapters.trainer import Noise, Step, apply_patches
from ._base import Criterion, CriterionConfig

# isort: split
# The built-in criterions import the names above from here, as a user's would.
from . import _contrastive, _pretraining, _registered, _weighted_model_loss  # noqa: F401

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
    "check_vocabulary",
    "class_names",
]

apply_patches()
