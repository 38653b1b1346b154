"""Whether `backend="auto"` may use an objective's kernels on a device."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from .objective import Objective

_ROWS = 4
_passed: set[tuple[type, tuple[object, ...], torch.device, torch.dtype]] = set()
_failed: set[torch.device] = set()


def kernels_agree(objective: Objective, like: Tensor, width: int) -> bool:
    """Compare the kernels with PyTorch on a few random rows of a tile `like` this one, once.

    A failure rules out every kernel on that device, with one warning.
    """
    key = (type(objective), objective.variant, like.device, like.dtype)
    if like.device not in _failed and key not in _passed:
        try:
            problem = _mismatch(objective, like, width)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its compilers and the driver raise many kinds
            problem = f"{type(error).__name__}: {error}"
        if problem is None:
            _passed.add(key)
        else:
            _failed.add(like.device)
            warnings.warn(
                f"fairseq-ext's Triton kernels failed their check on {like.device} ({problem}). "
                "The PyTorch back end takes over, with the same results and less speed. "
                "`make gpu-check` says more, and --loss-backend torch skips the check.",
                RuntimeWarning,
                stacklevel=2,
            )
    return like.device not in _failed


def _mismatch(objective: Objective, like: Tensor, width: int) -> str | None:
    views, height, columns = like[:, :_ROWS].shape
    # A generator of its own leaves dropout's alone.
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(views, height, columns, generator=generator, device="cpu") * 3
    logits[..., width:] = -torch.inf
    # Small enough that no plausible weight of a KL term overflows fp16.
    upstream = torch.linspace(2**-8, 2**-7, height, dtype=torch.float32, device=like.device)
    results = []
    for process in (objective.process_in_blocks, objective.launch):
        tile = logits.to(like.device, like.dtype, copy=True)
        stats = process(tile, slice(0, height), None, upstream)
        results.append({**stats, "gradient": tile[..., :width]})
    expected, found = results
    for name, wanted in expected.items():
        if not _agree(found[name], wanted, floor=1e-7 if name == "gradient" else 1e-4):
            return f"they give another {name} in {like.dtype}"
    return None


def _agree(found: Tensor, wanted: Tensor, floor: float) -> bool:
    if not (wanted.is_floating_point() and wanted.numel()):
        return torch.equal(found, wanted)
    rounding = max(1e-3, 2 * torch.finfo(wanted.dtype).eps)
    found, wanted = found.float(), wanted.float()
    # Each row at its own scale: a teacher's still holds logits.
    scale = wanted.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    # The objective's own inputs may hold NaN, as after an overflow.
    same = (found == wanted) | (found.isnan() & wanted.isnan())
    return bool((same | ((found - wanted).abs() <= rounding * scale + floor)).all())
