"""Statistics that a criterion declares, and their exact reduction over batches and ranks."""

from ._classification import SCORES as SCORES
from ._classification import ConfusionMatrix
from ._classification import binary_f1 as binary_f1
from ._classification import confusion_counts as confusion_counts
from ._correlation import Correlation, RankCorrelation
from ._correlation import moments as moments
from ._correlation import pearson as pearson
from ._error_rate import ErrorRate
from ._error_rate import edit_counts as edit_counts
from ._error_rate import require_editdistance as require_editdistance
from ._foreign import DUMMY as DUMMY
from ._foreign import ForeignReporter as ForeignReporter
from ._foreign import marked as marked
from ._groups import MeanByGroup
from ._model_values import ModelValues
from ._reducer import log as log
from ._reporter import Reporter as Reporter
from ._reporter import check_declared as check_declared
from ._running import RunningValues as RunningValues
from ._scalars import Average, Maximum, Mean, Perplexity, Ratio, Sum
from ._statistic import Statistic
from ._text import Bleu, Chrf

__all__ = [
    "Average",
    "Bleu",
    "Chrf",
    "ConfusionMatrix",
    "Correlation",
    "ErrorRate",
    "Maximum",
    "Mean",
    "MeanByGroup",
    "ModelValues",
    "Perplexity",
    "RankCorrelation",
    "Ratio",
    "Statistic",
    "Sum",
]
