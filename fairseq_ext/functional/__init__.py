"""Losses that never build the tokens × vocabulary matrix. They need torch, and not fairseq.

`__all__` is public. The other names here are for the rest of this project.
"""

# ruff: noqa: F401
from ._contrastive import ContrastiveOutput, contrastive_loss, siglip_loss
from ._cosines import all_cosines, equal_rows, paired_cosines
from ._cross_entropy import cross_entropy, linear_cross_entropy
from ._ctc import CtcOutput, linear_ctc_loss
from ._custom import linear_loss
from ._deferred import (
    Deferral,
    Site,
    borrowed_linear,
    built,
    compared,
    deferred_linear,
    deferring,
    kept_lately,
    patch,
    shared_grids,
    smoothed_nll_loss,
    unpack,
    version_of,
)
from ._distillation import linear_distillation_loss
from ._drop_worst import drop_worst
from ._engine import (
    BACKENDS,
    LOG_PROBS,
    LogProbs,
    Projection,
    RowLoss,
    Rows,
    Terms,
    check_choice,
    check_range,
    not_compiled,
    triton_obstacle,
)
from ._host import to_device
from ._objective import linear_objective
from ._outputs import LossOutput, ObjectiveOutput, TwoViewOutput
from ._parallel import ALONE, VocabShard
from ._two_views import linear_two_view_loss, symmetric_kl
from ._vocab_parallel import VocabParallelCrossEntropy

__all__ = [
    "ALONE",
    "LOG_PROBS",
    "ContrastiveOutput",
    "CtcOutput",
    "LossOutput",
    "ObjectiveOutput",
    "RowLoss",
    "Rows",
    "Terms",
    "TwoViewOutput",
    "VocabParallelCrossEntropy",
    "VocabShard",
    "contrastive_loss",
    "cross_entropy",
    "deferred_linear",
    "drop_worst",
    "linear_cross_entropy",
    "linear_ctc_loss",
    "linear_distillation_loss",
    "linear_loss",
    "linear_objective",
    "linear_two_view_loss",
    "siglip_loss",
    "symmetric_kl",
    "to_device",
]
