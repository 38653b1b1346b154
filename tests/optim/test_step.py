"""`fused_adam` against fairseq's `adam`, each inside fairseq's own trainer."""

import copy
from functools import cache

import pytest
import torch
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from torch import nn

from fairseq_ext.optim import _chunks, _kernel
from tests.support.commands import TRANSFORMER
from tests.support.models import parsed
from tests.support.references import Operations

PRECISIONS = {
    "fp32": "",
    "fp16": "--fp16",
    "unflattened": "--fp16 --fp16-no-flatten-grads",
    "bf16": "--bf16",
    "memory-efficient": "--memory-efficient-fp16",
    "amp": "--amp",
}
SETTINGS = "--cpu --lr 0.01 --weight-decay 0.1 --adam-eps 1e-3 --adam-betas (0.8,0.9)"


class Weights(nn.Module):
    """Of awkward sizes and layouts."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        shapes = [(301, 7), (), (5,), (0,), (3, 4, 5), (11, 13), (40,)]
        drawn = [torch.randn(shape, generator=generator) for shape in shapes]
        self.all = nn.ParameterList(drawn)
        self.all[-1].requires_grad_(False)


@cache
def config(data, flags):
    return convert_namespace_to_omegaconf(parsed(data, f"{TRANSFORMER} {SETTINGS} {flags}"))


def trainer_for(data, name, flags="", model=None, task=None):
    cfg = copy.deepcopy(config(data, f"--optimizer adam {flags}"))
    cfg.optimizer._name = name
    return Trainer(cfg, task or FairseqTask(None), model or Weights(), nn.Identity())


@pytest.fixture(autouse=True)
def amp_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda.amp, "GradScaler", lambda **x: torch.amp.GradScaler("cpu", **x))


def update(trainer, number, clip=3.0, poison=1):
    """The third parameter has a gradient in every other update."""
    optimizer, generator = trainer.optimizer, torch.Generator().manual_seed(number)
    optimizer.zero_grad()
    terms = [
        (x * torch.randn(x.shape, generator=generator).to(x.dtype)).float().sum()
        for place, x in enumerate(trainer.model.parameters())
        if place != 2 or number % 2
    ]
    optimizer.backward(sum(terms) * (1 + number % 3) * poison)
    optimizer.all_reduce_grads(trainer.model)
    optimizer.multiply_grads(torch.tensor(0.04) if number % 2 else 0.04)
    try:
        norm = optimizer.clip_grad_norm(clip)
    except OverflowError:
        return torch.nan
    trainer.task.optimizer_step(optimizer, trainer.model, number)
    return float(norm)


def weights(trainer):
    return [x.detach().float() for x in trainer.model.parameters()]


def assert_alike(ours, stock):
    half = next(stock.model.parameters()).dtype
    tolerance = 1e-5 if half == torch.float32 else 2 * torch.finfo(half).eps
    torch.testing.assert_close(weights(ours), weights(stock), rtol=tolerance, atol=tolerance / 10)
    states = [x.optimizer.state_dict() for x in (ours, stock)]
    assert states[0].keys() == states[1].keys()
    assert states[0]["param_groups"] == states[1]["param_groups"]
    # Stock's memory-efficient wrapper rounds the unscaled gradients to fp16, and ours does not.
    rtol, atol = (2e-3, 5e-5) if "Memory" in type(stock.optimizer).__name__ else (1e-4, 1e-7)
    torch.testing.assert_close(states[0]["state"], states[1]["state"], rtol=rtol, atol=atol)


@pytest.mark.parametrize("clip", [0, 3])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_gives_adams_numbers(data, precision, clip):
    ours, stock = (trainer_for(data, x, PRECISIONS[precision]) for x in ("fused_adam", "adam"))
    for number in range(12):
        poison = torch.inf if number == 5 and precision not in ("fp32", "bf16") else 1
        norms = [update(x, number, clip, poison) for x in (ours, stock)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-5, nan_ok=True)
    assert_alike(ours, stock)
    assert type(ours.optimizer).__name__ == type(stock.optimizer).__name__
    assert not weights(ours)[0].allclose(Weights().all[0], atol=0.02)


@pytest.mark.parametrize("precision", ["fp32", "unflattened", "memory-efficient"])
def test_a_parameter_that_is_not_contiguous_or_gets_other_memory(data, precision):
    def run(name):
        model = Weights()
        model.all[0].data = model.all[0].data.T.contiguous().T
        trainer = trainer_for(data, name, PRECISIONS[precision], model)
        for number in range(4):
            model.all[5].data = model.all[5].data.clone()
            update(trainer, number)
        return trainer

    assert_alike(run("fused_adam"), run("adam"))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_reads_the_others_state(data, precision):
    flags = PRECISIONS[precision]
    stock, switching = trainer_for(data, "adam", flags), trainer_for(data, "adam", flags)
    for number, name in enumerate(["fused_adam", "fused_adam", "adam", "fused_adam", "adam"]):
        for trainer in (stock, switching):
            state = copy.deepcopy(trainer.optimizer.state_dict())
            trainer.cfg.optimizer._name = name if trainer is switching else "adam"
            trainer._build_optimizer()
            trainer.optimizer.load_state_dict(state, {"eps": 0.01})
            update(trainer, number)
    assert_alike(switching, stock)


def test_a_state_of_another_model_is_refused(data):
    trainer = trainer_for(data, "adam", "--fp16", nn.Linear(3, 3))
    update(trainer, 1)
    with pytest.raises(ValueError, match="give --reset-optimizer"):
        trainer_for(data, "fused_adam", "--fp16").optimizer.load_state_dict(
            trainer.optimizer.state_dict()
        )


def test_a_factor_between_two_backward_passes_is_for_the_first(data):
    def run(name):
        trainer = trainer_for(data, name)
        for factor in (0.001, 1):
            (trainer.model.all[0].square().sum() / 1000).backward()
            trainer.optimizer.multiply_grads(factor)
        trainer.optimizer.step()
        return trainer

    assert_alike(run("fused_adam"), run("adam"))


class Meddling(FairseqTask):
    def optimizer_step(self, optimizer, model, update_num):
        model.all[5].grad.zero_()
        for weight in optimizer.params:
            if weight.grad is not None:
                weight.grad.clamp_(-0.02, 0.02)
        optimizer.step()
        for weight in optimizer.params:
            weight.data.clamp_(-1, 1)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_task_with_a_step_of_its_own_finds_what_it_would_under_adam(data, precision):
    flags, task = PRECISIONS[precision], Meddling(None)
    ours, stock = (trainer_for(data, x, flags, task=task) for x in ("fused_adam", "adam"))
    [update(trainer, number) for number in range(4) for trainer in (ours, stock)]
    assert_alike(ours, stock)


def new_moments(trainer):
    for state in trainer.optimizer.optimizer.state.values():
        state["exp_avg"] = torch.ones_like(state["exp_avg"])


def split_a_group(trainer):
    optimizer = trainer.optimizer.optimizer
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.1})


BETWEEN_STEPS = {
    "no state": lambda trainer: trainer.optimizer.optimizer.state.clear(),
    "new moments": new_moments,
    "clamped": lambda trainer: [x.data.clamp_(-0.5, 0.5) for x in trainer.optimizer.params],
    "a group": split_a_group,
    "frozen": lambda trainer: trainer.model.all[5].requires_grad_(False),
}


@pytest.mark.parametrize("change", BETWEEN_STEPS)
@pytest.mark.parametrize("precision", ["fp32", "unflattened"])
def test_what_is_changed_between_steps(data, precision, change):
    ours, stock = (trainer_for(data, x, PRECISIONS[precision]) for x in ("fused_adam", "adam"))
    if (precision, change) == ("unflattened", "a group"):
        with pytest.raises(ValueError, match="a second group of parameters in half precision"):
            split_a_group(ours)
        return
    for trainer in (ours, stock):
        update(trainer, 1), update(trainer, 3), BETWEEN_STEPS[change](trainer), update(trainer, 5)
    if change == "frozen":  # stock goes on stepping its fp32 copy
        torch.testing.assert_close(weights(ours), weights(stock), rtol=2e-3, atol=2e-4)
    else:
        assert_alike(ours, stock)
        ours.optimizer.load_state_dict(stock.optimizer.state_dict())
        assert_alike(ours, stock)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "memory-efficient"])
def test_no_tensor_is_of_the_models_size(data, precision, monkeypatch):
    monkeypatch.setattr(_chunks, "_CPU_CHUNK", 1000)
    trainer = trainer_for(data, "fused_adam", PRECISIONS[precision], nn.Linear(100, 100))
    update(trainer, 1)
    optimizer = trainer.optimizer
    with Operations() as operations:
        optimizer.clip_grad_norm(1), optimizer.step()
    buffers = optimizer.optimizer._buffers
    assert max(x.numel() for x in buffers) <= 1000 and operations.largest <= 10_000
    assert not any(x.untyped_storage().nbytes() for x in buffers)
    assert all(x.grad is None for x in getattr(optimizer, "fp32_params", ()))


def test_a_kernel_that_fails_its_check_gives_way_with_one_warning(data, monkeypatch):
    kernel = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *x, **how: kernel(*x, **how | {"eps": 0.0}))
    _kernel.kernel_for.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="failed its check on cpu") as caught:
            ours, stock = (trainer_for(data, x, "--fp16") for x in ("fused_adam", "adam"))
            [update(trainer, number) for number in range(3) for trainer in (ours, stock)]
    finally:
        _kernel.kernel_for.cache_clear()
    assert sum(x.category is RuntimeWarning for x in caught) == 1
    assert_alike(ours, stock)


@pytest.mark.parametrize(
    ("flags", "model", "cause"),
    [
        ("--fp16-adam-stats", Weights, "--fp16-adam-stats"),
        ("--use-bmuf", Weights, "--use-bmuf"),
        ("--zero-sharding os", Weights, "--zero-sharding os"),
        ("", lambda: nn.Embedding(3, 3, sparse=True), "sparse gradients"),
        ("", lambda: Weights().double(), "parameters in torch.float64"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_the_start(data, flags, model, cause):
    with pytest.raises(ValueError, match=f"{cause}; use --optimizer adam"):
        _ = trainer_for(data, "fused_adam", flags, model()).optimizer
