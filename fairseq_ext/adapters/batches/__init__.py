"""Two views of a batch, and its chunks."""

# ruff: noqa: F401
from .chunks import encode_in_chunks
from .layout import BatchLayout
from .views import Inputs, NoiseFunction, split_views, two_views
