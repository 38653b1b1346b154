"""What `--loss-terms` can add to any likelihood."""

from .distill import Distill, DistillConfig
from .model import ModelLosses, ModelLossesConfig
from .r3f import R3F, R3FConfig
from .rdrop import RDrop, RDropConfig
from .term import Passes, Term, Values, Views

TERMS: dict[str, type[Term]] = {
    "r3f": R3F,
    "rdrop": RDrop,
    "distill": Distill,
    "model": ModelLosses,
}

__all__ = [
    "TERMS",
    "DistillConfig",
    "ModelLosses",
    "ModelLossesConfig",
    "Passes",
    "R3FConfig",
    "RDropConfig",
    "Term",
    "Values",
    "Views",
]
