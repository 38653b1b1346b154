"""The tile loop, the one objective that most losses share, and what they need around them."""

# ruff: noqa: F401
from .autograd import is_last_backward, tiled_loss, without_autocast
from .backends import BACKENDS, triton_obstacle
from .checks import check_choice, check_projection, check_range, checked_weights
from .compiler import not_compiled
from .composite import objective_fields, score_terms
from .log_probs import LOG_PROBS, LogProbs, projection_of
from .objective import Objective, Stats, accumulation_dtype, row_maximum, select_rows, sum_exp_of
from .projection import LogitBounds, Projection, autocast_dtype
from .rows import RowFunction, RowLoss, Rows
from .softmax import SoftmaxObjective
from .targets import Targets
from .terms import CROSS_ENTROPY, Terms
from .tiles import Plan, Tiles
from .token_loss import (
    REDUCTIONS,
    LossOutput,
    Options,
    TwoViewOutput,
    localise,
    locate,
    reduce,
    score,
)
