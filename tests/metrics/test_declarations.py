"""No statistic collides with another, or vanishes, without a word."""

from dataclasses import dataclass

import pytest
import torch
from fairseq.logging import metrics as meters

from fairseq_ext.criterions import Criterion, CriterionConfig
from fairseq_ext.metrics import (
    Average,
    ConfusionMatrix,
    Correlation,
    Maximum,
    Mean,
    Ratio,
    Reporter,
    Statistic,
    Sum,
    log,
)
from tests.metrics.test_statistics import STATISTICS, encode, reduce, values
from tests.support.commands import TRANSFORMER
from tests.support.models import build, logged
from tests.support.references import Operations


@pytest.mark.parametrize(
    ("declared", "key"),
    [
        ((Mean("x"), Sum("x")), "x"),
        ((Maximum("x"), Correlation("x")), "x"),
        ((Ratio("accuracy", "a", "b"), ConfusionMatrix("classes")), "accuracy"),
        ((ConfusionMatrix("a"), ConfusionMatrix("b")), "accuracy"),
        ((Mean("gnorm"),), "gnorm"),
    ],
)
def test_one_key_twice_is_refused_when_the_class_is_defined(declared, key):
    with pytest.raises(ValueError, match=f"Mine.statistics: .* both log '{key}'"):
        type("Mine", (Criterion,), {"statistics": declared})


def test_a_tiny_average_keeps_its_digits():
    declared = (Mean("a"), Mean("b"), Average("both", of=("a", "b")))
    with meters.aggregate(new_root=True) as found:
        log(declared, [{"a": 1.22e-6, "b": 1.24e-6, "sample_size": 1}])
    assert found.get_smoothed_value("both") == 1.23e-6


def test_a_repeated_declaration_counts_once():
    type("Mine", (Criterion,), {"statistics": (Sum("x"), Sum("x"))})
    assert reduce([[{"x": 2}]], (Sum("x"), Sum("x"))) == {"x": 2}


@pytest.mark.parametrize("order", [1, -1])
def test_f1_collides_only_once_a_positive_class_is_given(order):
    declared = (Sum("f1"), ConfusionMatrix("classes"))[::order]
    classes = (torch.eye(2), torch.arange(2))
    assert reduce([[{"f1": 5, "classes": classes}]], declared)["f1"] == 5
    with pytest.raises(ValueError, match="'f1'"):
        reduce([[{"f1": 5, "classes": (*classes, 1)}]], declared)


def test_a_users_statistic_cannot_overwrite_an_entry():
    @dataclass(frozen=True)
    class Doubled(Statistic):
        def encode(self, values):
            return {"x": values["x"] * 2}

        def log(self, totals):
            pass

    with pytest.raises(ValueError, match=r"different values .* under 'x'"):
        encode((Sum("x"), Doubled()), {"x": 1})


def test_a_value_that_never_comes_gets_one_warning(caplog):
    reporter = Reporter(lambda: (Mean("los"), Sum("x"), Maximum("rare", optional=True)))
    for _ in range(2):
        reporter.output({"loss": 1, "x": 1, "sample_size": 1})
        reporter.warn_of_missing()
    assert len(caplog.records) == 1 and "the statistic 'los': compute has returned" in caplog.text


@pytest.mark.parametrize("statistic", [Maximum("x"), Sum("x")])
def test_logits_are_not_copied_whole(statistic):
    logits = torch.ones(3, 2**22, dtype=torch.float16)
    with torch.profiler.profile(profile_memory=True) as profile:
        encode((statistic,), {"x": logits})
    assert max(event.cpu_memory_usage for event in profile.events()) < logits.numel() * 4


def test_a_small_value_is_readable():
    batch = {"x": 4.07e-05, "y": 0.12345, "sample_size": 1}
    assert reduce([[batch]], (Mean("x"), Mean("y"))) == {"x": 4.07e-05, "y": 0.123}


def test_the_host_waits_once_however_many_keys():
    from fairseq_ext.metrics._reducer import on_host

    batch = values(torch.randn(9), torch.randn(9), torch.randn(9, 3), torch.randint(3, (9,)))
    outputs, moves = [encode(STATISTICS, batch)] * 3, []

    class Moves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            moves.extend([function] * (function is torch.Tensor.cpu))
            return function(*args, **(kwargs or {}))

    with Moves(), Operations() as operations:
        assert len(on_host(outputs)[0]) > 5
    assert (len(moves), operations.host_reads) == (1, 0)


def test_a_statistic_that_is_added_in_init_is_logged_and_checked(data):
    class Mine(Criterion):
        def __init__(self, cfg, task, added):
            super().__init__(cfg, task)
            self.statistics += (added,)

        def compute(self, model, sample):
            return {"loss": torch.ones(()), "sample_size": 1, "rows": 5}

    task, model, _, sample = build(data, TRANSFORMER)
    criterion = Mine(CriterionConfig(), task, Sum("rows"))
    assert logged(criterion, criterion(model, sample)[2]) == {"loss": 1, "rows": 5}
    with pytest.raises(ValueError, match="both log 'loss'"):
        Mine(CriterionConfig(), task, Sum("loss"))(model, sample)
