"""The names of `--criterion`.

The trainer keeps a run's optimiser state only if the criterion's class name is unchanged. So a
drop-in has the stock class's name, and no class here may be renamed.
"""

from . import contrastive, pretraining, weighted_model_loss, with_terms  # noqa: F401
