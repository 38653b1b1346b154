"""HuBERT's logits from one product of frames and label embeddings, and those of its relatives.

A module's method is stood in for if, on a few frames, it computes what the product does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...functional import all_cosines, built, equal_rows, not_compiled, paired_cosines
from ..model import replaced
from .head import CHECKED_FRAMES, Check, is_plain_glu

_METHODS = ("compute_nce", "compute_logits")
_VIEWS = ("Expand", "Unsqueeze", "Split", "Slice", "View")


def hubert_logits(
    x: Tensor, positives: Tensor, classes: Tensor, temperature: float, same: Tensor | None = None
) -> Tensor:
    """`[frames, 1 + classes]`: the positive's, and each class's, -inf where it is the `same`."""
    same = equal_rows(positives, classes) if same is None else same
    others = all_cosines(x, classes).masked_fill_(same, -torch.inf)
    return torch.cat([paired_cosines(x, positives)[:, None], others], 1).to(x.dtype) / temperature


def _unrepeated(repeated: Any, module: Any) -> Tensor | None:
    """`[classes, D]`, if `repeated` is a view that has them once for each frame.

    `repeated[:, 0]` would get a gradient of the whole size, so they are taken from its base.
    """
    if type(repeated) is not Tensor or repeated.dim() != 3 or repeated._base is None:
        return None
    base, own = repeated._base, getattr(module, "label_embs_concat", None)
    # Under FSDP the base has all the model's weights.
    base = own if isinstance(own, Tensor) and own._base is base else base
    node: Any = repeated.grad_fn
    while node and node is not base.grad_fn and node.name().startswith(_VIEWS):
        node = node.next_functions[0][0]
    is_plain_view = node is None or node is base.grad_fn or getattr(node, "variable", None) is base
    if not is_plain_view or (repeated.stride(1) and repeated.shape[1] > 1):
        return None
    return base.as_strided(repeated.shape[::2], repeated.stride()[::2], repeated.storage_offset())


class _StandIns:
    """For one module and one pass."""

    def __init__(self, module: Any, check: Check) -> None:
        self._module, self._check = module, check
        self._glu_calls: list[tuple[Tensor, Tensor]] = []

    def lean(self, name: str) -> Callable[..., Tensor]:
        own, ours = getattr(self._module, name), getattr(self, name)

        @not_compiled
        def method(*args: Any, **options: Any) -> Tensor:
            if self._check.fused:
                args = tuple(built(x, name) for x in args)
                # The products here are not to be deferred.
                with torch._C.DisableTorchFunction():
                    if not options and (logits := ours(own, *args)) is not None:
                        return logits
                self._check.give_way(f"{type(self._module).__name__}'s {name} is of another form")
            return own(*args, **options)

        return method

    def _agree(self, ours: Any, own: Any, *few: Tensor) -> bool:
        if not self._check.checked and few[0].numel():
            try:
                self._check.compare_functions(ours, own, few, self._module.logit_temp)
            except (AssertionError, IndexError, TypeError, ValueError, RuntimeError) as error:
                if "out of memory" in str(error):
                    raise
                self._check.give_way(f"it cannot be checked on a few frames ({error})")
        return self._check.fused

    def compute_nce(self, own: Any, *args: Any) -> Tensor | None:
        if len(args) != 3 or (classes := _unrepeated(args[2], self._module)) is None:
            return None
        (x, positives, _), few = args, slice(CHECKED_FRAMES)
        if x.dim() != 2 or x.shape != positives.shape:
            return None
        # The GLU may round a class otherwise than the positive that it equals.
        rows = [rows for y in args[1:] for result, rows in self._glu_calls if result is y]
        same = equal_rows(*rows) if len(rows) == 2 else None
        ours = partial(hubert_logits, temperature=self._module.logit_temp)

        def theirs(x: Tensor, positives: Tensor, classes: Tensor) -> Tensor:
            return own(x, positives, classes[:, None].expand(-1, len(x), -1))

        agree = self._agree(ours, theirs, x[few], positives[few], classes)
        return ours(x, positives, classes, same=same) if agree else None

    def compute_logits(self, own: Any, *args: Any) -> Tensor | None:
        """AV-HuBERT's, of `[utterances, frames, D]` and `[classes, D]`."""
        if [getattr(x, "ndim", None) for x in args] != [3, 2]:
            return None

        def ours(x: Tensor, classes: Tensor) -> Tensor:
            return all_cosines(x, classes).to(x.dtype) / self._module.logit_temp

        return (
            ours(*args) if self._agree(ours, own, args[0][:1, :CHECKED_FRAMES], args[1]) else None
        )

    def glu(self, own: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        @not_compiled
        def forward(x: Tensor) -> Tensor:
            classes = _unrepeated(x, self._module)
            result = own(x) if classes is None else own(classes)[:, None].expand(-1, x.shape[1], -1)
            self._glu_calls.append((result, x if classes is None else classes))
            return result

        return forward


class HubertHeads:
    def __init__(self) -> None:
        self._checks: WeakKeyDictionary[Any, dict[str, dict[str, Check]]] = WeakKeyDictionary()

    @contextmanager
    def lean(self, model: Any) -> Iterator[bool]:
        """Gives whether the model has such a head."""
        if model not in self._checks:
            self._checks[model] = {
                path: {name: Check() for name in names}
                for path, module in model.named_modules()
                if (names := [name for name in _METHODS if hasattr(type(module), name)])
                and hasattr(module, "logit_temp")
            }
        with ExitStack() as stack:
            for path, checks in self._checks[model].items():
                module = model.get_submodule(path)
                glu: Any = getattr(module, "target_glu", None)
                for name, check in checks.items():
                    stand_ins = _StandIns(module, check)
                    stack.enter_context(replaced(module, **{name: stand_ins.lean(name)}))
                    if name == "compute_nce" and check.fused and is_plain_glu(glu):
                        stack.enter_context(replaced(glu, forward=stand_ins.glu(glu.forward)))
            yield bool(self._checks[model])
