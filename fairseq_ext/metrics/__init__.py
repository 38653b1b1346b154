"""Statistics that a criterion declares, and their exact reduction over batches and ranks."""

from ._classification import ConfusionMatrix
from ._correlation import Correlation
from ._scalars import Maximum, Mean, Perplexity, Ratio, Sum
from ._statistic import Statistic

__all__ = [
    "ConfusionMatrix",
    "Correlation",
    "Maximum",
    "Mean",
    "Perplexity",
    "Ratio",
    "Statistic",
    "Sum",
]
