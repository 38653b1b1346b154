"""The Triton kernels, their launchers and their first-use check. Triton is imported lazily."""

from .first_use import kernels_agree
from .launchers import (
    cross_entropy_gradient,
    distillation_gradient,
    measure_distillation,
    measure_softmax,
    measure_two_views,
    two_view_gradient,
)

__all__ = [
    "cross_entropy_gradient",
    "distillation_gradient",
    "kernels_agree",
    "measure_distillation",
    "measure_softmax",
    "measure_two_views",
    "two_view_gradient",
]
