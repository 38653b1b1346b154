"""The losses under the rest of torch: its compiler, and higher derivatives."""

import pytest
import torch

from fairseq_ext import functional
from tests.support.references import problem, value_and_gradients

LOSSES = {
    "linear": lambda h, w, t: functional.linear_cross_entropy(h, w, t).loss,
    "unreduced": lambda h, w, t: functional.linear_cross_entropy(h, w, t, reduction="none").loss,
    "logits": lambda h, w, t: functional.cross_entropy(h @ w.T, t).loss,
    "custom": lambda h, w, t: functional.linear_loss(lambda z, _: z.std(-1), h, w, t).loss,
    "distilled": lambda h, w, t: functional.linear_distillation_loss(h, w, -h, w, t).loss,
    "two-view": lambda h, w, t: functional.linear_two_view_loss(h, -h, w, t, kl_weight=2).loss,
    "kl": lambda h, w, t: functional.symmetric_kl(h @ w.T, -h @ w.T),
    "clip": lambda h, w, t: functional.contrastive_loss(h, w[:9], logit_scale=2.0).loss,
    "siglip": lambda h, w, t: functional.siglip_loss(h, w[:9], logit_scale=2, logit_bias=1).loss,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled("linear|two-view|clip")
def test_torch_compile_runs_around_a_loss_and_does_not_recompile(name):
    torch.compiler.reset()
    graphs = []

    def loss(hidden, weight, target):
        return LOSSES[name](hidden.tanh(), weight, target).sum().sqrt()

    compiled = torch.compile(loss, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    counts = []
    for _ in range(2):
        (hidden, weight, _), target = problem(shape=(9,))
        found, expected = (
            value_and_gradients(lambda *x, f=f, t=target: f(*x, t), [hidden, weight])
            for f in (compiled, loss)
        )
        torch.testing.assert_close(found, expected)
        counts.append(len(graphs))
    assert counts[0] == counts[1] >= 2


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_second_derivative_raises(name, dtype):
    (hidden, weight, _), target = problem(shape=(9,))
    hidden, weight = (x.to(dtype).requires_grad_() for x in (hidden, weight))
    loss = LOSSES[name](hidden, weight, target).sum()
    (expected,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    (gradient,) = torch.autograd.grad(loss, hidden, create_graph=True)
    assert torch.equal(gradient, expected)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss + gradient.square().sum(), weight)
