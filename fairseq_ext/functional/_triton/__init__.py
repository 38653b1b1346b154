"""The Triton kernels and their launchers. They know nothing of the engine; Triton loads lazily."""

from .launchers import Kernels, measure_sigmoid, write_sigmoid_gradient

__all__ = ["Kernels", "measure_sigmoid", "write_sigmoid_gradient"]
