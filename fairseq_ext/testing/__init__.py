"""A test for a criterion of one's own. It needs no test framework."""

from ._check import check_criterion

__all__ = ["check_criterion"]
