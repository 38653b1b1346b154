"""The registered criterions and terms, and what it takes to write more."""

from ..compat.older import refuse_if_too_old

refuse_if_too_old()

# ruff: noqa: E402
from ..adapters.corpora import Corpora, audio_of, file_name
from ..adapters.heads import CtcHead, Head
from ..adapters.model import (
    States,
    Teacher,
    check_vocabulary,
    class_names,
    count_layers,
    keeping_layers,
)
from ..adapters.protocols import Model, Sample, Task
from ..adapters.trainer import Noise, Step, apply_patches
from ..functional import Rows
from ._base import Criterion, CriterionConfig, Values
from ._batch import Alignments, Batch, FusedLoss, Plan, TeacherKL, Total, ViewsKL, of_kind
from ._flags import (
    BackendConfig,
    SmoothingConfig,
    choice,
    flag,
    number,
    read_names,
    read_number,
    read_numbers,
    within,
)
from ._likelihood import Likelihood, LikelihoodConfig, loss_terms
from ._registry import follow_registrations, register_term
from ._sentences import GenerationConfig
from ._term import Term
from ._term_weights import TermWeights, TermWeightsConfig

# isort: split
# The built-in terms and criterions import the names above from here, as a user's would.
from . import terms  # noqa: F401

# isort: split
from . import registered  # noqa: F401
from .likelihoods.smoothed import TokenConfig, TokenCriterion

__all__ = [
    "Alignments",
    "BackendConfig",
    "Batch",
    "Corpora",
    "Criterion",
    "CriterionConfig",
    "CtcHead",
    "FusedLoss",
    "GenerationConfig",
    "Head",
    "Likelihood",
    "LikelihoodConfig",
    "Model",
    "Noise",
    "Plan",
    "Rows",
    "Sample",
    "SmoothingConfig",
    "States",
    "Step",
    "Task",
    "Teacher",
    "TeacherKL",
    "Term",
    "TermWeights",
    "TermWeightsConfig",
    "TokenConfig",
    "TokenCriterion",
    "Total",
    "Values",
    "ViewsKL",
    "audio_of",
    "check_vocabulary",
    "choice",
    "class_names",
    "count_layers",
    "file_name",
    "flag",
    "keeping_layers",
    "loss_terms",
    "number",
    "of_kind",
    "read_names",
    "read_number",
    "read_numbers",
    "register_term",
    "within",
]

apply_patches()
follow_registrations()
