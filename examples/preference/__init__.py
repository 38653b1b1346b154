"""A --user-dir package of losses over whole sentences: CPO, DPO and on-policy distillation."""

from . import cpo, dpo, on_policy, task  # noqa: F401
