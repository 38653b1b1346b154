"""Deferred logits: a true tensor whose values are made only if a use needs them.

`tensor` is the subclass. It notes each operation on a `tape`, which can build the values as PyTorch
would have. `recipe` says what the rows are instead, `rules` how an operation changes that, and
`uses` answers from it, through the `normalizer`. `interception` defers a model's own projections.
"""

# ruff: noqa: F401
from .interception import Deferral, Site, deferring
from .linear import borrowed_linear, deferred_linear
from .patches import patch
from .recipe import compared, kept_lately
from .smoothing import smoothed_nll_loss
from .tensor import built, shared_grids, unpack
from .weights import version_of
