"""What our metadata cannot ask an installer for, and the line that says how to get it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.util import find_spec

OLDEST_TORCH = (2, 4)
# The second half of the README's command.
FAIRSEQ_COMMAND = 'pip install --no-deps fairseq "hydra-core<1.4" "omegaconf<2.4"'
_NEED_TORCH = ("adapters", "criterions", "functional", "metrics", "optim", "testing")


def old_torch() -> str | None:
    import torch

    # Builds such as 2.4.0a0 will do, although they compare as older than 2.4.
    if tuple(map(int, torch.__version__.split(".")[:2])) >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return f"fairseq-ext needs torch {oldest} or later, and this is torch {torch.__version__}"


def absent_packages() -> str | None:
    from importlib import metadata

    absent = [name for name in ("fairseq", "hydra", "omegaconf") if find_spec(name) is None]
    if not absent:
        return None
    # An environment that uv made has no pip.
    ours = next(iter(metadata.distributions(name="fairseq-ext")), None)
    is_uv = ours is not None and (ours.read_text("INSTALLER") or "").strip() == "uv"
    command = f"uv {FAIRSEQ_COMMAND}" if is_uv else FAIRSEQ_COMMAND
    return f"this environment lacks {', '.join(absent)}; run: {command}"


class TorchCheck:
    """An import finder that finds nothing, and stops our packages before an old torch does."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        package, _, part = name.partition(".")
        if package == "fairseq_ext" and part in _NEED_TORCH and (problem := old_torch()):
            raise ImportError(problem)


def check_torch_on_import() -> None:
    sys.meta_path.insert(0, TorchCheck())
