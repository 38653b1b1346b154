"""What a Hydra config needs in order to name one of our criterions."""

from __future__ import annotations

import importlib
import os
from functools import wraps
from types import ModuleType
from typing import Any

# Listed here so that a job with any other criterion imports nothing of ours.
CRITERIONS = (
    "contrastive",
    "fused_cross_entropy",
    "fused_ctc",
    "fused_distillation",
    "fused_hubert",
    "fused_label_smoothed_cross_entropy",
    "fused_label_smoothed_cross_entropy_with_alignment",
    "fused_label_smoothed_cross_entropy_with_ctc",
    "fused_masked_lm",
    "fused_rdrop",
    "fused_wav2vec",
    "label_smoothed_cross_entropy_r3f",
    "sentence_prediction_r3f",
    "weighted_model_loss",
)


def register_user_dir(_: ModuleType) -> None:
    """Let a config say `${fairseq_ext:user_dir}`: Hydra needs an absolute path."""
    from omegaconf import OmegaConf

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # Forks use omegaconf 2.1 or later, which warns about the older method.
    register = getattr(OmegaConf, "register_new_resolver", None) or OmegaConf.register_resolver
    register("fairseq_ext", lambda key: {"user_dir": package}[key])


def _register(cfg: Any) -> None:
    from fairseq import utils
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
    from omegaconf import DictConfig, OmegaConf, open_dict

    criterion = cfg.get("criterion")
    name = criterion.get("_name") if isinstance(criterion, DictConfig) else criterion
    if name not in CRITERIONS:
        return
    if name not in CRITERION_REGISTRY:
        # The user's own package comes first: it may be another copy of ours, or use this name.
        utils.import_user_module(cfg.common)
    if name not in CRITERION_REGISTRY:
        importlib.import_module("fairseq_ext")
    own_types = (dict, str, CRITERION_DATACLASS_REGISTRY.get(name))
    if OmegaConf.get_type(cfg, "criterion") not in own_types:
        # Renamed, a node of the stock config's class could not be merged into ours.
        with open_dict(cfg):
            settings, cfg.criterion = OmegaConf.to_container(criterion), None
            cfg.criterion = settings


def register_before_use(module: ModuleType) -> bool:
    """fairseq-hydra-train fills in and resolves the config before it imports `user_dir`."""
    add_defaults = module.add_defaults

    @wraps(add_defaults)
    def add_our_defaults(cfg: Any) -> None:
        _register(cfg)
        add_defaults(cfg)

    vars(module)["add_defaults"] = add_our_defaults
    return True
