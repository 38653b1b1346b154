"""The tile loop, and what every loss needs around it."""

from .autograd import not_compiled, tiled_loss
from .backends import BACKENDS, triton_obstacle
from .checks import check_choice, check_head, check_range, check_target
from .head import Head, LogitBounds
from .objective import Objective, Stats, accumulation_dtype, row_maximum
from .targets import Targets, find_positions
from .token_loss import REDUCTIONS, LossOutput, Options, TwoViewOutput, localise, token_loss

__all__ = [
    "BACKENDS",
    "REDUCTIONS",
    "Head",
    "LogitBounds",
    "LossOutput",
    "Objective",
    "Options",
    "Stats",
    "Targets",
    "TwoViewOutput",
    "accumulation_dtype",
    "check_choice",
    "check_head",
    "check_range",
    "check_target",
    "find_positions",
    "localise",
    "not_compiled",
    "row_maximum",
    "tiled_loss",
    "token_loss",
    "triton_obstacle",
]
