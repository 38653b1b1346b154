"""The registered criterions and terms, and what it takes to write more."""

from ..compat.older import refuse_if_too_old

refuse_if_too_old()

# ruff: noqa: E402
from ..adapters.corpora import Corpora
from ..adapters.heads import CtcHead, Head, Plan
from ..adapters.model import (
    States,
    Teacher,
)
from ..adapters.protocols import Model, Sample, Task
from ..adapters.trainer import Noise, Step, apply_patches
from ..functional import Rows
from . import registered, terms  # noqa: F401
from ._base import Criterion, CriterionConfig, Values
from ._batch import Alignments, Batch, FusedLoss, TeacherKL, Total, ViewsKL
from ._flags import (
    BackendConfig,
    SmoothingConfig,
    choice,
    flag,
    number,
    read_names,
    within,
)
from ._likelihood import Likelihood, LikelihoodConfig, loss_terms
from ._registry import follow_registrations, register_term
from ._sentences import GenerationConfig
from ._term import Term
from ._term_weights import TermWeights, TermWeightsConfig
from .likelihoods.tokens import TokenConfig, TokenCriterion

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
    "choice",
    "flag",
    "loss_terms",
    "number",
    "read_names",
    "register_term",
    "within",
]

apply_patches()
follow_registrations()
