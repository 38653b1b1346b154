"""Reaches into fairseq's models, data and trainer for the criterions.

`model` unwraps and loads models, `batches` makes two views or chunks of a batch, `heads` runs a
model up to its projection, `corpora` looks into the datasets, and `trainer` hooks into the
training loop.
"""

# Importing fairseq registers the criterions, which need this package's modules whole.
import fairseq  # noqa: F401
