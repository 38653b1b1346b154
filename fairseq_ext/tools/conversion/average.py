"""The mean of several checkpoints of one model."""

from __future__ import annotations

import hashlib
import math
import re
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...adapters.model import KEY, PROGRESS, read_raw
from ...compat.models import drop_fast_path_copies
from ...files import InputError
from ..files.atomic import atomic_file

State = dict[str, Any]

_PERIODIC = r"checkpoint(\d+|_\d+_\d+|_last)\.pt"
_BEST = r"checkpoint(_best|\.best_.+)\.pt"
# Settings that change what the weights mean, and no weight's shape. The rest of a model's config
# may hold every flag of the run.
_MEANING = re.compile(
    r"^arch$|^_name$|heads$|activation_fn$|normalize_before$|scale_embedding$|^share_"
)


def _open(path: Path) -> State:
    # Mapped, so that the optimiser's state is never read.
    state = read_raw(path, mmap=zipfile.is_zipfile(path))
    drop_fast_path_copies(state["model"])
    return state


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Namespace):
        tree = vars(tree)
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _leaves(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], tree


def _tensors(state: State) -> dict[str, Tensor]:
    leaves = (*_leaves(state["model"]), *_leaves(state.get("criterion"), "criterion."))
    return {name: value for name, value in leaves if isinstance(value, Tensor)}


def _config(state: State, group: str) -> dict[str, Any]:
    return dict(_leaves(state["cfg"][group] if state.get("cfg") else state["args"]))


def _updates(state: State) -> int:
    return state.get("optimizer_history", [{}])[-1].get("num_updates", 0)


def _check_alike(first: State, other: State, names: tuple[Path, Path]) -> None:
    def refuse_any_difference(one: State, two: State, keys: Sequence[str]) -> None:
        for key in keys:
            if (left := one.get(key, "absent")) != (right := two.get(key, "absent")):
                raise InputError(
                    f"cannot average these: {key} is {left} in {names[0]} but {right} in "
                    f"{names[1]}; give checkpoints of one model"
                )

    one, two = first["shapes"], other["shapes"]
    refuse_any_difference(one, two, [*one, *two])
    one, two = first["settings"], other["settings"]
    refuse_any_difference(one, two, [key for key in one if key in two])


def _description(state: State) -> State:
    digests = state.get("extra_state", {}).get(KEY, {}).get("dictionaries", {})
    settings = {k: v for k, v in _config(state, "model").items() if _MEANING.search(k)}
    return {
        "shapes": {name: f"of shape {list(x.shape)}" for name, x in _tensors(state).items()},
        "settings": {**settings, **{f"the {k}'s digest": v[:8] for k, v in digests.items()}},
    }


def choose(folder: Path, count: int, *, best: bool) -> list[Path]:
    """The last or best `count` of a --save-dir. Copies of one update count once."""
    if count < 1:
        raise InputError(f"--{'best' if best else 'last'} must be at least 1, got {count}")
    pattern = f"{_PERIODIC}|{_BEST}" if best else _PERIODIC
    ranked: dict[int, tuple[float, int, Path]] = {}
    measures = set()
    for path in sorted(folder.iterdir()):
        if re.fullmatch(pattern, path.name):
            state, score = _open(path), 0.0
            if best:
                score, cfg = state["extra_state"].get("val_loss"), _config(state, "checkpoint")
                if score is None or math.isnan(score):
                    continue
                measures.add(cfg.get("best_checkpoint_metric", "loss"))
                score *= 1 if cfg.get("maximize_best_checkpoint_metric") else -1
            ranked.setdefault(_updates(state), (score, _updates(state), path))
    if len(measures) > 1:
        raise InputError(
            f"the checkpoints in {folder} were scored by {' and '.join(sorted(measures))}, which "
            "cannot be compared; name the files instead"
        )
    if len(ranked) < count:
        raise InputError(
            f"{folder} has {len(ranked)} different {'validated ' * best}checkpoints, not {count}; "
            "ask for fewer, or name the files"
        )
    return [path for *_, path in sorted(ranked.values())[-count:]]


def _digest(state: State) -> bytes:
    digest = hashlib.sha256(str(_updates(state)).encode())
    for _, tensor in sorted(_tensors(state).items()):
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


def average(paths: Sequence[Path], output: Path) -> list[Path]:
    """Returns those that were used: copies, such as checkpoint_last.pt, count once.

    All but the floating-point weights comes from the one that was trained longest.
    """
    if any(output.exists() and path.exists() and output.samefile(path) for path in paths):
        raise InputError(f"--output would overwrite the input {output}; choose another file")
    with atomic_file(output) as draft:
        sums: dict[str, Tensor] = {}
        by_updates: dict[int, Path] = {}
        used: dict[bytes, Path] = {}
        first = None
        for path in paths:
            state = _open(path)
            first = first or _description(state)
            _check_alike(first, _description(state), (paths[0], path))
            if (digest := _digest(state)) not in used:
                used[digest] = by_updates[_updates(state)] = path
                _add(sums, _tensors(state), path)
            del state
        state = _open(by_updates[max(by_updates)])
        _replace_by_means(state, sums, len(used))
        state.pop("last_optimizer_state", None)
        for key in ("ema", "ema_fp32_params", "val_loss"):
            state.get("extra_state", {}).pop(key, None)
        state.get("extra_state", {}).get(KEY, {}).pop(PROGRESS, None)
        with draft.open("wb") as file:
            torch.save(state, file)
    return list(used.values())


def _is_mask(tensor: Tensor) -> bool:
    """A model may store an attention mask of 0 and -inf."""
    return tensor.dim() > 1 and set(tensor.unique().tolist()) == {0, -math.inf}


def _add(sums: dict[str, Tensor], tensors: Mapping[str, Tensor], path: Path) -> None:
    for name, tensor in tensors.items():
        # fairseq leaves the buffer `_float_tensor` uninitialised.
        if tensor.is_floating_point() and not name.endswith("_float_tensor"):
            if tensor.isnan().any() or (tensor.isinf().any() and not _is_mask(tensor)):
                raise InputError(f"{name} has NaN or inf in {path}; leave that checkpoint out")
            if name in sums:
                sums[name] += tensor
            else:
                sums[name] = tensor.to(torch.float64, copy=True)


def _replace_by_means(state: State, sums: dict[str, Tensor], count: int) -> None:
    means: dict[int, Tensor] = {}
    changes = []
    for name, tensor in _tensors(state).items():
        if name in sums:
            # A mean of halves needs more digits than they have.
            mean = sums.pop(name).div_(count).to(torch.promote_types(tensor.dtype, torch.float32))
            # Tied weights are stored once.
            tied = means.setdefault(tensor.data_ptr(), mean)
            changes.append((tensor, tied if tied.equal(mean) else mean))
    for tensor, mean in changes:
        tensor.data = mean
