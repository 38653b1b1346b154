"""Whatever a model does with its output layer, the loss and every gradient are the stock one's."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fairseq import utils
from fairseq.modules import GradMultiply
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.modules.quant_noise import quant_noise
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.criterions.test_label_smoothed import FUSED, STOCK
from tests.support import unedited  # noqa: F401
from tests.support.commands import ENCODER, TRANSFORMER
from tests.support.models import assert_same_loss, build, gradients
from tests.support.references import Operations, token_losses

VOCAB = 40


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Layer(nn.Linear):
    """A projection whose forward pass is `function(self, features)`."""

    def __init__(self, function, outputs=VOCAB):
        super().__init__(16, outputs)
        self.function, self.other = function, nn.Linear(16, VOCAB)
        self.calls = 0

    def forward(self, x):
        return self.function(self, x)


def projection(make):
    return lambda model: setattr(model.decoder, "output_projection", make())


def layer(function, **sizes):
    return projection(lambda: Layer(function, **sizes))


def on_projection(change):
    return lambda model: change(model.decoder.output_projection)


def after_forward(change):
    def alter(model):
        model.register_forward_hook(lambda model, _, out: (change(model, out[0]), out[1]))

    return alter


def method(name, function):
    return lambda model: setattr(model, name, function)


def both(*changes):
    return lambda model: [change(model) for change in changes]


def linear(self, x):
    return F.linear(x, self.weight, self.bias)


def within(context):
    def function(self, x):
        with context():
            return linear(self, x.float())

    return function


def clamp_weight(module, result=None):
    module.weight.data.clamp_(-0.1, 0.1)
    return result


def borrow_weight(self, x):
    own = self.weight.data
    self.weight.data = own + 0.1
    logits = linear(self, x)
    self.weight.data = own
    return logits


def decay_weight(self, x):
    self.weight.data.mul_(0.9)
    return linear(self, x)


def decay_later(self, x):
    self.calls += 1
    return decay_weight(self, x) if self.calls > 1 else linear(self, x)


def binarise_around(projection, module=None):
    def before(*_):
        projection.trained = projection.weight.data.clone()
        projection.weight.data.sign_()

    def after(*_):
        projection.weight.data.copy_(projection.trained)

    (module or projection).register_forward_pre_hook(before)
    (module or projection).register_forward_hook(after)


def exchange_around(projection):
    def before(*_):
        projection.trained = [projection.weight]
        projection._parameters["weight"] = projection.weight * 2

    projection.register_forward_pre_hook(before)
    projection.register_forward_hook(lambda m, *_: m._parameters.update(weight=m.trained[0]))


def tanh_first(projection):
    projection.register_forward_hook(lambda *x: x[2].tanh(), prepend=True)


def write_rows(self, x):
    self.weight.detach()[3] += 0.1
    return linear(self, x)


def write_out(self, x):
    torch.add(self.bias.data, 0.1, out=self.bias.data)
    return linear(self, x)


def decay_body(model):
    model.encoder.layers[0].fc1.register_forward_pre_hook(
        lambda module, _: torch._foreach_mul_([module.weight.data], 0.9) and None
    )


def renormalise(model):
    model.encoder.embed_tokens.max_norm = 0.5


def count_calls(self, x):
    self.calls += 1
    return linear(self, x * self.calls)


def draw_from_every_stream(self, x):
    return linear(self, F.dropout(x, 0.2) * (1 + np.random.rand() + random.random()))


def hook_logits(self, x):
    logits = linear(self, x)
    logits.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return logits


def in_place(_, logits):
    logits[..., 0] = -5
    return logits


def from_second_batch(model, logits):
    model.batches = getattr(model, "batches", 0) + 1
    return logits if model.batches == 1 else logits * 2


def capped_from_second_batch(model, logits):
    model.batches = getattr(model, "batches", 0) + 1
    return logits if model.batches == 1 else logits.tanh()


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


class Special(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return 2 * result if func is F.linear else result


def coarsely_saved():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().round(), lambda x: x)


def stack(*layers):
    return nn.Sequential(*layers, nn.Linear(16, VOCAB))


batch_norm = projection(lambda: stack(BatchNorm(16)))
rescaled = after_forward(lambda _, logits: logits * 2)
FUSABLE = {
    "transform": projection(lambda: stack(nn.Linear(16, 16), nn.GELU())),
    "weight norm": on_projection(parametrizations.weight_norm),
    "spectral norm": on_projection(parametrizations.spectral_norm),
    "old spectral norm": on_projection(nn.utils.spectral_norm),
    "pruned": on_projection(lambda module: prune.l1_unstructured(module, "weight", 0.5)),
    "frozen": on_projection(lambda module: module.requires_grad_(False)),
    "hook on the weight": on_projection(lambda module: module.weight.register_hook(torch.tanh)),
    "cosine": layer(lambda self, x: F.linear(9 * F.normalize(x, dim=-1), F.normalize(self.weight))),
    "drop-connect": layer(lambda self, x: F.linear(x, F.dropout(self.weight, 0.3))),
    "separate bias": layer(lambda self, x: self.bias + F.linear(x, self.weight)),
    "padded vocabulary": layer(linear, outputs=VOCAB + 24),
    "slice of a weight": layer(lambda self, x: F.linear(x, self.weight[3:]), outputs=VOCAB + 3),
    "scaled gradient of features": layer(lambda self, x: linear(self, GradMultiply.apply(x, 0.1))),
    "detached features": layer(lambda self, x: linear(self, x.detach())),
    "unused second head": layer(lambda self, x: (self.other(x), linear(self, x), self.other(x))[1]),
    "log-softmax inside": layer(lambda self, x: linear(self, x).float().log_softmax(-1)),
    "batch norm": batch_norm,
    "own counter": layer(count_calls),
    "every random stream": layer(draw_from_every_stream),
    "checkpointed transform": projection(lambda: stack(checkpoint_wrapper(nn.LayerNorm(16)))),
    "autocast on": layer(within(lambda: torch.autocast("cpu"))),
    "two biases": layer(lambda self, x: linear(self, x) + self.other.bias),
    "matmul": layer(lambda self, x: x @ self.weight.T),
    "weight swapped for the pass": layer(borrow_weight),
    "quant noise": on_projection(lambda module: quant_noise(module, 0.2, 4)),
    "weight decayed before use": layer(decay_weight),
    "weight decayed from the second batch": layer(decay_later),
    "weight written through a view": layer(write_rows),
    "weight written as out=": layer(write_out),
    "body decayed, rescaled": both(decay_body, rescaled),
    "renormalised embedding, rescaled": both(renormalise, rescaled),
    "rescaled": rescaled,
    "changed in place": after_forward(in_place),
    "temperature": method(
        "get_normalized_probs", lambda out, log_probs: (out[0] / 2).log_softmax(-1)
    ),
    "targets from the output": method("get_targets", lambda sample, out: out[0].argmax(-1)),
    "batch norm, rescaled": both(batch_norm, rescaled),
    "random streams, rescaled": both(layer(draw_from_every_stream), rescaled),
    "batch norm, rescaled later": both(batch_norm, after_forward(from_second_batch)),
}
NOT_FUSED = {
    "fairseq's checkpoint": projection(lambda: checkpoint_wrapper(stack(nn.LayerNorm(16)))),
    "torch's checkpoint": layer(lambda self, x: checkpoint(linear, self, x, use_reentrant=True)),
    "coarsely saved activations": layer(within(coarsely_saved)),
    "hook on the output": on_projection(lambda m: m.register_forward_hook(lambda *x: x[2].tanh())),
    "backward hook": on_projection(
        lambda module: module.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    ),
    "hook on the logits": layer(hook_logits),
    "scaled gradient of logits": layer(lambda self, x: GradMultiply.apply(linear(self, x), 0.1)),
    "low-rank adapter": layer(lambda self, x: linear(self, x) + self.other(x)),
    "sliced logits": layer(lambda self, x: linear(self, x)[..., :VOCAB], outputs=VOCAB + 8),
    "tensor subclass": layer(lambda self, x: F.linear(x, self.weight.as_subclass(Special))),
    "weight clamped after use": layer(lambda self, x: clamp_weight(self, linear(self, x))),
    "weight clamped after the pass": after_forward(
        lambda model, logits: clamp_weight(model.decoder.output_projection, logits)
    ),
    "binarised by hooks": on_projection(binarise_around),
    "binarised by hooks on the model": lambda model: binarise_around(
        model.decoder.output_projection, model
    ),
    "parameter exchanged by hooks, rescaled": both(
        on_projection(exchange_around), on_projection(tanh_first)
    ),
    "custom function": after_forward(lambda _, logits: Doubling.apply(logits)),
    "gradient reversal": after_forward(lambda _, logits: Reversal.apply(logits)),
    "softmax over time": after_forward(lambda _, logits: logits.log_softmax(1)),
    "log-sigmoid": method("get_normalized_probs", lambda out, log_probs: F.logsigmoid(out[0])),
    "no normalisation": method("get_normalized_probs", lambda out, log_probs: out[0].float()),
    "capped later": after_forward(capped_from_second_batch),
}


def history(data, flags, alter, autocast=False):
    """Of two training batches and one to validate: loss, gradients, state and random streams."""
    _, model, criterion, sample = build(data, flags)
    alter(model)
    np.random.seed(0), random.seed(0)
    steps = []
    for training in (True, True, False):
        with torch.autocast("cpu", enabled=autocast):
            loss = criterion(model.train(training), sample)[0]
        state = {k: v.clone() for k, v in model.state_dict().items() if "_float_tensor" not in k}
        streams = [torch.rand(()).item(), np.random.rand(), random.random()]
        steps.append((loss.detach().float(), gradients(loss, model), state, streams))
    return steps


def compare(data, caplog, flags, alter=lambda _: None, tolerance=1e-4, **how):
    ours, stock = (history(data, f"{flags} {x}", alter, **how) for x in (FUSED, STOCK))
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)
    return caplog.text.count("takes the logits path")


@pytest.mark.parametrize("name", [*FUSABLE, *NOT_FUSED])
def test_an_unusual_output_layer(data, caplog, name):
    alter = FUSABLE.get(name) or NOT_FUSED[name]
    # In bf16 even the order of two additions shows.
    tolerance = 0.05 if "autocast" in name else 1e-4
    warnings = compare(data, caplog, f"{TRANSFORMER} --dropout 0.3", alter, tolerance)
    assert warnings == (name in NOT_FUSED)


@pytest.mark.parametrize("name", [*FUSABLE, *NOT_FUSED])
def test_an_unusual_output_layer_under_stocks_own_code(data, name):
    alter, flags = (FUSABLE | NOT_FUSED)[name], f"{TRANSFORMER} --dropout 0.3 --criterion"
    both = (history(data, f"{flags} {x}", alter) for x in ("fused_unedited", "unedited"))
    tolerance = 0.05 if "autocast" in name else 1e-4
    torch.testing.assert_close(*both, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", [*FUSABLE, *NOT_FUSED])
def test_only_the_model_itself_writes_to_its_parameters(data, name):
    def writes(flags):
        _, model, criterion, sample = build(data, f"{TRANSFORMER} {flags}")
        (FUSABLE | NOT_FUSED)[name](model)
        with Writes(model) as seen:
            criterion(model, sample), criterion(model, sample)
        return seen.names

    assert writes(FUSED) == writes(STOCK)


class Writes(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.model, self.names = model, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            first = tree_leaves((kwargs or {}).get("out", args[0]))[0].untyped_storage()
            named = self.model.named_parameters()
            self.names += [name for name, p in named if p.untyped_storage() is first]
        return func(*args, **(kwargs or {}))


def test_a_projection_that_stays_in_fp32_under_autocast(data, caplog):
    alter = layer(within(lambda: torch.autocast("cpu", enabled=False)))
    assert compare(data, caplog, TRANSFORMER, alter, autocast=True) == 1
    assert "a change of autocast" in caplog.text


def test_a_decoder_that_projects_inline(data, caplog):
    flags = (
        f"--arch lightconv {ENCODER} --decoder-embed-dim 16 --decoder-layers 1 "
        "--encoder-kernel-size-list [3] --decoder-kernel-size-list [3]"
    )

    def clear_biases(model):  # fairseq's main branch leaves these uninitialised
        for name, value in model.state_dict().items():
            if name.endswith("conv_bias"):
                value.zero_()

    assert compare(data, caplog, flags, clear_biases) == 0


def test_an_adaptive_softmax_trains(data, caplog):
    flags = f"{TRANSFORMER} --adaptive-softmax-cutoff 10"
    _, model, fused, sample = build(data, f"{flags} {FUSED} --label-smoothing 0")
    live = sample["target"] != 1
    features = model(**sample["net_input"])[0][live]
    clusters = zip(*model.decoder.adaptive_softmax(features, sample["target"][live]))
    expected = sum(F.cross_entropy(*pair, reduction="sum") for pair in clusters)
    assert_same_loss(fused(model, sample)[0], expected, model)
    assert "logits path: the model uses an adaptive softmax" in caplog.text


def normalise_in_its_own_way(model):
    model.get_normalized_probs = lambda output, **_: output[0].softmax(-1).add(1e-3).log()


def test_z_loss_takes_the_logits_behind_a_softmax_or_refuses(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED} --z-loss 0.1")
    normalise = model.get_normalized_probs
    model.get_normalized_probs = lambda output, **how: normalise((output[0] / 2, None), **how)
    smoothing = criterion.cfg.label_smoothing, "others", 0.1
    each = token_losses(model(**sample["net_input"])[0] / 2, sample["target"], *smoothing, ignore=1)
    assert_same_loss(criterion(model, sample)[0], each.sum(), model)
    normalise_in_its_own_way(model)
    with pytest.raises(ValueError, match="set --z-loss 0"):
        criterion(model, sample)
    with pytest.raises(ValueError, match=r"normalises in its own way.*leave out logits=True"):
        criterion.head(model, sample, logits=True)


def test_a_head_that_is_not_fused_gives_a_users_loss_the_same_logits(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    fused = criterion.head(model, sample)
    model.fused_head = lambda **_: None
    plain = criterion.head(model, sample)
    assert plain.weight is None
    torch.testing.assert_close(plain.features, F.linear(fused.features, fused.weight))


def test_one_unfusable_model_does_not_unfuse_another(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    other = copy.deepcopy(model)
    NOT_FUSED["hook on the output"](other)
    assert not isinstance(criterion.head(other, sample).weight, torch.Tensor)
    assert criterion.head(model, sample).weight.is_set_to(model.decoder.output_projection.weight)


def test_a_model_runs_once_whatever_becomes_of_its_logits(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    NOT_FUSED["capped later"](model)
    shapes = []
    model.decoder.output_projection.register_forward_pre_hook(
        lambda _, x: shapes.append(x[0].shape)
    )
    for _ in range(3):
        criterion(model, sample)
    assert [shape[0] for shape in shapes] == [5, 5, 5]


def test_validating_in_inference_mode_first_does_not_spoil_training(data, caplog):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    stock = build(data, f"{TRANSFORMER} {STOCK}").criterion
    expected = stock(model, sample)[0]
    with torch.inference_mode():
        torch.testing.assert_close(criterion(model.eval(), sample)[0], expected)
    assert_same_loss(criterion(model.train(), sample)[0], expected, model)
    assert "logits path" not in caplog.text


def test_the_logits_in_a_heads_output_can_be_used(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    logits = criterion.head(model, sample).output[0]
    torch.testing.assert_close(logits.tanh(), model(**sample["net_input"])[0].tanh())
    with pytest.raises(RuntimeError, match="their head was fused"):
        criterion.head(model, sample).output[0].register_hook(print)


@pytest.mark.parametrize("name", ["quant noise", "weight decayed before use"])
def test_a_head_keeps_its_weight_through_a_second_pass(data, name):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    FUSABLE[name](model)
    first, then = criterion.head(model, sample), model.decoder.output_projection.weight.clone()
    assert not criterion.head(model, sample).weight.equal(then) and first.weight.equal(then)


def declare(model):
    """The manual's example: a temperature, folded into the features."""
    FUSABLE["temperature"](model)

    def fused_head(**net_input):
        features, _ = model(**net_input, features_only=True)
        return features / 2, model.decoder.output_projection.weight, None

    model.fused_head = fused_head


@pytest.mark.parametrize(
    ("alter", "warnings"), [(declare, 0), (method("fused_head", lambda **_: None), 1)]
)
def test_a_model_can_declare_its_head_or_forbid_fusing(data, caplog, alter, warnings):
    assert compare(data, caplog, f"{TRANSFORMER} --dropout 0.3", alter) == warnings


def test_the_logits_matrix_is_never_made(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}", sentences=40)
    model.decoder.output_projection = nn.Linear(16, 5000)
    inputs = {key: x.repeat_interleave(16, 0) for key, x in sample["net_input"].items()}
    tokens, target = 16 * sample["ntokens"], sample["target"].repeat_interleave(16, 0)
    with Operations() as operations:
        criterion(model, {"net_input": inputs, "target": target, "ntokens": tokens})[0].backward()
    assert operations.largest <= tokens * 5000 / 6


@pytest.mark.parametrize(
    ("name", "is_shared"),
    [
        ("quant noise", False),
        ("drop-connect", False),
        ("weight decayed before use", False),
        ("transform", True),
        ("separate bias", True),
        ("rescaled", True),
        ("slice of a weight", True),
    ],
)
def test_each_of_two_passes_is_scored_by_its_own_weight(data, caplog, name, is_shared):
    def two_passes(ours):
        _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED} --dropout 0.3")
        FUSABLE[name](model)
        if not ours:
            return [model(**sample["net_input"])[0] for _ in range(2)]
        heads = criterion.twin_heads(model, sample, separate=True)
        if heads[0].weight is None:
            return [head.features for head in heads]
        return [F.linear(head.features, head.weight, head.bias) for head in heads]

    torch.testing.assert_close(two_passes(True), two_passes(False))
    cause = "mul_ of the projection's" if "decayed" in name else "not known to project by the same"
    assert (cause in caplog.text) != is_shared


def watch_modes(model):
    """How many function modes are on as each of the encoder, a decoder layer and the head ends."""
    seen, decoder = [], model.decoder
    for module in (model.encoder, decoder.layers[0], decoder.output_projection):
        module.register_forward_hook(lambda *_: seen.append(torch._C._len_torch_function_stack()))
    return seen


@pytest.mark.parametrize("flags", [FUSED, "--criterion fused_unedited"])
def test_after_the_first_batch_nothing_before_the_head_is_watched(data, caplog, flags):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {flags}")
    seen, before = watch_modes(model), dict(vars(model.decoder.output_projection))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.step()
        criterion(model, sample)[0].backward()
    assert seen == [1, 1, 1] + [0, 0, 1] * 2 and "logits path" not in caplog.text
    assert vars(model.decoder.output_projection) == before


def test_a_head_that_only_later_batches_reach_is_found(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion fused_unedited")
    kinds = []
    model.register_forward_hook(lambda *call: kinds.append(type(call[2][0]) is not torch.Tensor))
    heads = [model.decoder.output_projection, nn.Sequential(Layer(linear, outputs=1200))]
    for batch in range(16):
        model.decoder.output_projection = heads[batch % 2]
        criterion(model, sample)[0].backward()
    assert kinds == [True, False] + [True] * 14


def test_a_second_head_that_the_criterion_makes_in_a_later_batch_is_reported(data, caplog):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion fused_unedited")
    criterion(model, sample)
    weight, loss = model.decoder.embed_tokens.weight, criterion.compute_loss
    criterion.compute_loss = lambda *x, **how: (F.linear(weight, weight).sum(0), loss(*x, **how))[1]
    criterion(model, sample), criterion(model, sample)
    assert caplog.text.count(f"takes the logits path: sum at {__file__}") == 1


def test_a_teacher_of_the_users_own_has_its_own_line(data, caplog):
    caplog.set_level(logging.INFO)
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    teacher, compute = copy.deepcopy(model), criterion.compute
    teacher.get_normalized_probs = lambda output, **_: utils.softmax(output[0], 0).log()
    line = teacher.get_normalized_probs.__code__.co_firstlineno
    criterion.compute = lambda *x: (criterion.head(teacher, sample), compute(*x))[1]
    criterion(model, sample), criterion(model, sample)
    assert [x for x in caplog.messages if "head" in x] == [
        f"the teacher's head takes the logits path: softmax at {__file__}:{line} built its logits "
        "(decoder.output_projection)",
        "the model's head is fused with the loss (decoder.output_projection)",
    ]


def test_logits_that_are_built_after_the_criterion_are_reported(data, caplog):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}")
    criterion.head(model, sample).output[0].cumsum(0)
    assert f"logits path: cumsum at {__file__}" in caplog.text
