"""The built-in names of `--loss-terms`. They register as a user's do, and act in this order."""

from . import r3f, rdrop, distill, model, cr_ctc, inter_ctc, mrt  # noqa: F401, I001
