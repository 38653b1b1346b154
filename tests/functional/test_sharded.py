"""Real ranks on gloo. Each group runs many checks, because starting one is the slow part."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_ext.functional import (
    VocabParallelCrossEntropy,
    VocabShard,
    cross_entropy,
    linear_cross_entropy,
    linear_two_view_loss,
)
from tests.support.pool import on_ranks
from tests.support.references import problem, reduced, symmetric, token_losses, value_and_gradients

BOUNDS = {2: [0, 4, 7], 3: [0, 1, 5, 7]}


def own_shard():
    # The ranks hold the shards in reverse order.
    bounds, place = BOUNDS[dist.get_world_size()], dist.get_world_size() - 1 - dist.get_rank()
    return VocabShard(bounds[place], bounds[place + 1], 7), slice(bounds[place], bounds[place + 1])


def check_values(smooth_over, reduction):
    torch.manual_seed(0)
    shard, own = own_shard()
    (a, b, weight, bias), target = problem(views=2, vocab=7)
    smoothing = {"label_smoothing": 0.1, "smooth_over": smooth_over, "z_loss": 0.01}
    how = {**smoothing, "reduction": reduction, "shard": shard, "tile_rows": 4}

    def plain(logits, other=None):
        divergence = 0 if other is None else symmetric(logits, other) * (target != -100)
        return reduced(
            token_losses(logits, target, **smoothing) + 2 * divergence, target, reduction
        )

    def same(ours, expected, *inputs):
        torch.testing.assert_close(
            value_and_gradients(ours, inputs), value_and_gradients(expected, inputs)
        )

    def gathered(tensor):
        """This rank's slice, whose gradient is completed with the other ranks'."""
        tensor.register_hook(
            lambda gradient: (dist.all_reduce(total := gradient.clone()), total)[1]
        )
        return tensor[..., own] if tensor.dim() == 3 else tensor[own]

    logits = F.linear(a, weight, bias)
    same(lambda z: cross_entropy(gathered(z), target, **how).loss, plain, logits)
    same(
        lambda a, w, c: linear_cross_entropy(a, gathered(w), target, bias=gathered(c), **how).loss,
        lambda *inputs: plain(F.linear(*inputs)),
        *(a, weight, bias),
    )
    same(
        lambda a, b, w: linear_two_view_loss(a, b, gathered(w), target, kl_weight=2, **how).loss,
        lambda a, b, w: plain(a @ w.T, b @ w.T),
        *(a, b, weight),
    )
    result = cross_entropy(logits[..., own], target, **how)
    torch.testing.assert_close(result.nll, token_losses(logits, target).sum())
    assert (result.correct, result.count) == (
        (logits.argmax(-1) == target).sum(),
        (target >= 0).sum(),
    )


def check_edges():
    shard, own = own_shard()
    ties = torch.randint(2, (60, 7)).float()
    assert cross_entropy(ties[:, own], ties.argmax(-1), shard=shard).correct == 60
    masked = torch.tensor([[0.0] * 2 + [-torch.inf] * 5])[:, own].requires_grad_()
    for target, expected in ((0, 0.6931), (-100, 0)):
        loss = cross_entropy(masked, torch.tensor([target]), shard=shard).loss
        assert loss.item() == pytest.approx(expected, abs=1e-4)
        assert torch.autograd.grad(loss, masked)[0].isfinite().all()


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = torch.utils._pytree.tree_leaves(args)
            self.sizes.append(max(x.numel() for x in tensors if isinstance(x, torch.Tensor)))
        return func(*args, **(kwargs or {}))


def check_traffic():
    rank, ranks, seen = dist.get_rank(), dist.get_world_size(), []
    for width, tile_rows in ((10, 21), (5000, 2)):
        torch.manual_seed(0)
        (hidden, weight, _), target = problem(vocab=width)
        target = target.clamp(max=0)
        shard = VocabShard(rank * width, (rank + 1) * width, ranks * width)
        with Collectives() as collectives:
            inputs = (hidden.requires_grad_(), weight.requires_grad_(), target.abs() * 0)
            linear_cross_entropy(*inputs, shard=shard, tile_rows=tile_rows).loss.backward()
        seen.append(collectives.sizes)
    assert seen[0] == seen[1] and len(seen[0]) == 3


def check_dtensor():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    (hidden, weight, _), target = problem(vocab=7)
    expected = value_and_gradients(lambda w: linear_cross_entropy(hidden, w, target).loss, [weight])
    sharded = distribute_tensor(weight, mesh, [Shard(0)])
    loss, gradient = value_and_gradients(
        lambda w: linear_cross_entropy(hidden, w, target).loss, [sharded]
    )
    torch.testing.assert_close((loss, gradient.full_tensor()), expected)
    logits = distribute_tensor(hidden @ weight.T, mesh, [Shard(2)])
    torch.testing.assert_close(cross_entropy(logits, target).loss, loss)
    with pytest.raises(ValueError, match="sharded over the vocabulary alone"):
        linear_cross_entropy(hidden, distribute_tensor(weight, mesh, [Shard(1)]), target)


def errors():
    rank, ranks, messages = dist.get_rank(), dist.get_world_size(), []
    last = rank == ranks - 1
    for shift, width, label in ((-1, 4, 0), (1, 2, 0), (0, 2, 0), (0, 3, 1)):
        shard = VocabShard(3 * rank + shift * last, 3 * rank + 3, 3 * ranks)
        with pytest.raises(ValueError) as error:
            cross_entropy(
                torch.zeros(1, width if last else 3), torch.tensor([label * last]), shard=shard
            )
        messages.append(str(error.value))
    return messages


def check_all():
    for case in itertools.product(["all", "others"], ["mean", "sum", "none"]):
        check_values(*case)
    check_edges()
    check_traffic()
    check_dtensor()
    return errors()


@pytest.mark.parametrize("ranks", [2, 3])
def test_shards_give_the_single_process_result_and_the_same_errors(ranks):
    first, *others = on_ranks(ranks, check_all)
    assert all(messages == first for messages in others)
    for message, cause in zip(first, ["overlap", "gap", "holds 2 classes", "target differs"]):
        assert cause in message


def check_mesh():
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("x", "vocab", "y"))
    x, column, y = mesh.get_coordinate()
    rows, own = slice(*[0, 5, 5, 6, 13][2 * x + y :][:2]), slice(*[0, 2, 7][column:][:2])
    (hidden, weight, bias), target = problem(shape=(13,), vocab=7)
    module = VocabParallelCrossEntropy(mesh, label_smoothing=0.1)

    def plain(logits):
        return reduced(token_losses(logits, target, 0.1), target, "mean")

    loss, *whole = value_and_gradients(lambda *x: plain(F.linear(*x)), [hidden, weight, bias])
    ours = value_and_gradients(
        lambda h, *head: module(h, target[rows], *head).loss, [hidden[rows], weight[own], bias[own]]
    )
    torch.testing.assert_close(ours, (loss, whole[0][rows], whole[1][own], whole[2][own]))

    logits = F.linear(hidden, weight, bias)
    ours = value_and_gradients(lambda z: module(z, target[rows]).loss, [logits[rows, own]])
    torch.testing.assert_close(ours, (loss, value_and_gradients(plain, [logits])[1][rows, own]))

    head = distribute_tensor(weight, mesh, [Replicate(), Shard(0), Replicate()]).requires_grad_()
    result = module(
        hidden[rows], target[rows], head, distribute_tensor(bias, mesh["vocab"], [Shard(0)])
    )
    (result.loss * 0.7).backward()
    torch.testing.assert_close(head.grad.full_tensor(), whole[1])
    assert (result.correct, result.count) == (
        (logits.argmax(-1) == target).sum(),
        (target >= 0).sum(),
    )

    with pytest.raises(ValueError, match="target 9 is out of range" if x + y == 0 else "another"):
        module(logits[rows, own], target[rows].abs() * 0 + 9 * (x + y == 0))


def test_a_2x2x2_mesh_with_uneven_and_empty_batches():
    assert on_ranks(8, check_mesh) == [None] * 8
