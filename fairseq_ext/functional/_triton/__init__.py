"""The Triton kernels and their launchers. They know nothing of the engine; Triton loads lazily."""

from .launchers import Kernels

__all__ = ["Kernels"]
