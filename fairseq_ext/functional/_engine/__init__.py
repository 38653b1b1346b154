"""The tile loop, the one objective that most losses share, and what they need around them."""

# ruff: noqa: F401
from .autograd import is_last_backward, tiled_loss, without_autocast
from .backends import BACKENDS, triton_obstacle
from .blocks import Block, is_compiled, run_block
from .checks import check_choice, check_projection, check_range, checked_weights
from .compiler import not_compiled
from .log_probs import score_log_probs
from .objective import (
    Objective,
    Stats,
    accumulation_dtype,
    block_spans,
    row_maximum,
    select_rows,
    sum_exp_of,
)
from .positions import REDUCTIONS, Options, Positions, localise, locate
from .projection import LOG_PROBS, LogitBounds, LogProbs, Projection, autocast_dtype, projection_of
from .row_losses import RowObjective
from .rows import RowFunction, RowLoss, Rows
from .softmax import SoftmaxObjective, scaled
from .targets import Targets
from .terms import CROSS_ENTROPY, Terms
from .tiles import TileJob, Tiles, is_one_tile
