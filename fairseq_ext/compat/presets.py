"""Hydra needs an absolute `common.user_dir`, which a preset cannot know."""

from __future__ import annotations

import os
from types import ModuleType


def register_user_dir(_: ModuleType) -> None:
    """Let a config say `${fairseq_ext:user_dir}`."""
    from omegaconf import OmegaConf

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    OmegaConf.register_resolver("fairseq_ext", {"user_dir": package}.__getitem__)
