"""What `--loss-terms` can add to a likelihood."""

from .cr_ctc import CrCtc, CrCtcConfig
from .distill import Distill, DistillConfig
from .inter_ctc import InterCtc, InterCtcConfig
from .model import ModelLosses, ModelLossesConfig
from .r3f import R3F, R3FConfig
from .rdrop import RDrop, RDropConfig
from .term import CtcTerms, Passes, Term, Values, Views

TERMS: dict[str, type[Term]] = {
    "r3f": R3F,
    "rdrop": RDrop,
    "distill": Distill,
    "model": ModelLosses,
}
CTC_TERMS = {**TERMS, "cr_ctc": CrCtc, "inter_ctc": InterCtc}
JOINT_CTC_TERMS = {**TERMS, "inter_ctc": InterCtc}

__all__ = [
    "CTC_TERMS",
    "JOINT_CTC_TERMS",
    "TERMS",
    "CrCtcConfig",
    "CtcTerms",
    "DistillConfig",
    "InterCtcConfig",
    "ModelLosses",
    "ModelLossesConfig",
    "Passes",
    "R3FConfig",
    "RDropConfig",
    "Term",
    "Values",
    "Views",
]
