"""How a model is run and scored: which positions count, the `sample_size`, and the stock log."""

# ruff: noqa: F401
from .alignment import AlignmentConfig, TokensWithAlignment
from .classes import Classes, ClassesConfig
from .ctc import Ctc, CtcConfig
from .joint_ctc import JointCtcConfig, TokensWithCtc
from .likelihood import loss_terms
from .masked_lm import MaskedLm, MaskedLmConfig
from .smoothed import SmoothedConfig, SmoothedTokens
from .stock_methods import StockCrossEntropy, StockLabelSmoothed
from .tokens import TokensConfig
