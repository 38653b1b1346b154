"""Cross-entropy on a device mesh with one vocabulary axis and any number of batch axes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ._engine import Options, Projection, localise, not_compiled
from ._objective import linear_objective
from ._outputs import LossOutput
from ._parallel import VocabShard, all_gather, all_reduce, local, rank_in, replicated, with_value


class VocabParallelCrossEntropy(nn.Module):
    """`cross_entropy` or `linear_cross_entropy` over a whole `DeviceMesh`, as in Bian et al., 2021.

    Ranks that differ only on `vocab_axis` hold the same positions and different classes. Every
    other axis splits the batch. Each rank gets the loss and the counts of the whole batch, and its
    part of the single-process gradients: those of `weight` and `bias` are already summed over the
    batch axes. With `reduction="none"`, `loss` has this rank's positions.

    Args:
        mesh: the ranks. Pass a sub-mesh to leave axes out.
        vocab_axis: the name or index of the axis that splits the vocabulary.
        **options: those of `cross_entropy`, except `shard`.
    """

    def __init__(self, mesh: Any, vocab_axis: str | int = "vocab", **options: Any) -> None:
        super().__init__()
        names = mesh.mesh_dim_names or ()
        axis = names.index(vocab_axis) if vocab_axis in names else vocab_axis
        if axis not in range(-mesh.ndim, mesh.ndim):
            raise ValueError(
                f"vocab_axis must name or number one of the mesh's {mesh.ndim} axes {names}, "
                f"got {vocab_axis!r}"
            )
        if "shard" in options:
            raise ValueError("the mesh determines the shard; leave out shard=")
        self._batch_groups = [mesh.get_group(index) for index in range(mesh.ndim)]
        self._vocab_group = self._batch_groups.pop(int(axis))
        self._options, self._reduction = options, Options(**options).reduction

    @not_compiled
    def forward(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> LossOutput:
        """`input` is hidden states if `weight` is given, else logits.

        Any argument may be a DTensor. Plain slices of the vocabulary may differ in size, and are
        taken to be in the order of the ranks.
        """
        if bias is not None and weight is None:
            raise ValueError("bias needs weight; add it to the logits instead")
        projection, shard = localise(Projection((input,), weight, bias), None)
        target = local(target)
        shard = shard or self._shard_by_rank(projection.width, target)
        weight, bias = (
            None if tensor is None else replicated(tensor, self._batch_groups)
            for tensor in (projection.weight, projection.bias)
        )
        reduction = self._reduction
        options = {**self._options, "reduction": "none" if reduction == "none" else "sum"}
        try:
            own = linear_objective(
                projection.views, weight, target, bias=bias, shard=shard, **options
            )
        except ValueError:
            # The other vocabulary groups are about to wait for this one.
            all_reduce(target.new_ones(5, dtype=torch.float64), self._batch_groups)
            raise
        sums = [own.count * 0, own.loss.detach().sum(), own.nll, own.correct, own.count]
        failures, total, nll, correct, count = all_reduce(
            torch.stack([value.double() for value in sums]), self._batch_groups
        )
        if failures:
            raise ValueError(
                "another vocabulary group of the mesh was given bad input; see its error"
            )
        loss = own.loss if reduction == "none" else with_value(own.loss, total)
        if reduction == "mean":
            loss = loss / count.long().clamp(min=1)
        return LossOutput(loss, nll.to(own.nll.dtype), correct.long(), count.long())

    def _shard_by_rank(self, width: int, like: Tensor) -> VocabShard:
        widths = (
            all_gather(like.new_tensor([width], dtype=torch.long), self._vocab_group)
            .flatten()
            .tolist()
        )
        start = sum(widths[: rank_in(self._vocab_group)])
        return VocabShard(start, start + width, sum(widths), self._vocab_group)
