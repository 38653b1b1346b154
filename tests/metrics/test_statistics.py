import math

import pytest
import torch
from fairseq.logging import metrics as meters
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

from fairseq_ext.metrics import (
    ConfusionMatrix,
    Correlation,
    Maximum,
    Mean,
    Ratio,
    Reporter,
    Sum,
    log,
)
from tests.support.commands import ROOT, train
from tests.support.references import Operations

STATISTICS = (
    Sum("x", digits=9),
    Mean("y", per="rows", bits=True, digits=9),
    Mean("large", per="large_rows", digits=9),
    Ratio("ratio", "y", "rows", scale=100, digits=9),
    Maximum("peak", digits=9),
    ConfusionMatrix("matrix", digits=9),
    Correlation("pearson", digits=9),
)


def values(x, y, logits, target):
    large = {"large": x[x > 1], "large_rows": (x > 1).sum()} if (x > 1).any() else {}
    scores = {"matrix": (logits, target, 2), "pearson": (x, y)}
    return {"x": x, "y": y, "rows": len(x), "peak": x - 9, **scores, **large}


def encode(statistics, values):
    return Reporter(lambda: statistics).output(values)


def reduce(steps, statistics=STATISTICS):
    with meters.aggregate(new_root=True) as aggregate:
        for batches in steps:
            log(statistics, [encode(statistics, batch) for batch in batches])
    return dict(aggregate.get_smoothed_values())


@given(st.lists(st.integers(0, 40), max_size=8), st.integers(1, 4), st.integers(0, 999))
def test_any_split_reduces_to_the_whole(cuts, per_step, seed):
    torch.manual_seed(seed)
    x, noise = torch.randn(2, 40, dtype=torch.float64)
    x[0] = 2
    y, logits, target = x + noise + 100, torch.randn(40, 5), torch.randint(4, (40,))
    columns = [column.tensor_split(sorted(cuts)) for column in (x, y, logits, target)]
    batches = [values(*batch) for batch in zip(*columns)]
    steps = [batches[start : start + per_step] for start in range(0, len(batches), per_step)]
    predicted = logits.argmax(-1)
    expected = {
        "x": x.sum(),
        "y": y.mean() / math.log(2),
        "large": x[x > 1].mean(),
        "ratio": 100 * y.mean(),
        "peak": x.max() - 9,
        "accuracy": 100 * accuracy_score(target, predicted),
        "f1_macro": 100 * f1_score(target, predicted, average="macro"),
        "f1": 100 * f1_score(target == 2, predicted == 2, zero_division=0),
        "mcc": matthews_corrcoef(target, predicted),
        "pearson": pearsonr(x, y)[0],
    }
    assert reduce(steps) == pytest.approx({k: float(v) for k, v in expected.items()}, abs=1e-7)


def test_undefined_scores_are_zero():
    same = torch.full((5,), 0.1)
    batch = {
        "matrix": (torch.zeros(5, 3), torch.zeros(5).long(), 2),
        "pearson": (same, torch.rand(5)),
    }
    scores = reduce([[batch]])
    assert (scores["mcc"], scores["f1"], scores["pearson"]) == (0, 0, 0)


def test_meters_start_afresh_after_a_reset():
    with meters.aggregate(new_root=True) as aggregate:
        for peak in (9, 2):
            aggregate.reset()
            log(STATISTICS, [encode(STATISTICS, {"peak": peak, "y": peak, "rows": 1})])
    assert (aggregate.get_smoothed_value("peak"), aggregate.get_smoothed_value("ratio")) == (2, 200)


def test_encoding_reads_no_tensor():
    batch = values(torch.randn(9), torch.randn(9), torch.randn(9, 3), torch.randint(3, (9,)))
    with Operations() as operations:
        assert encode(STATISTICS, batch)
    assert operations.host_reads == 0


def test_a_missing_weight_is_named():
    with pytest.raises(
        ValueError, match=r"Mean\('y'\) divides by 'rows', which the criterion did not"
    ):
        encode(STATISTICS, {"y": 1})


def test_ranks_agree_with_one_process_and_any_statistic_can_pick_the_best(data, tmp_path):
    keys = [
        "words",
        "long_length",
        "even_share",
        "peak",
        "accuracy",
        "f1",
        "f1_macro",
        "mcc",
        "pearson",
    ]

    def scores(flags, best, ranks=1):
        run = train(
            data,
            tmp_path / best,
            "--criterion every_statistic --max-epoch 2 --lr 1e-4 "
            f"--best-checkpoint-metric {best} {flags}",
            model="--arch scripted",
            user_dir=ROOT / "tests/support/scripted",
            ranks=ranks,
        )
        assert run.column(f"best_{best}", "valid")[-1] == run.column(best, "valid")[-1]
        return [
            [record[key] for key in keys] for record in run.records("train") + run.records("valid")
        ]

    whole = scores("--batch-size 40", "peak")
    assert scores("--batch-size 3 --update-freq 2", "mcc", ranks=2) == whole
    assert scores("--batch-size 6 --ddp-backend legacy_ddp", "pearson", ranks=3) == whole


@pytest.mark.parametrize("kind", ["bleu", "chrf"])
def test_text_scores_equal_sacrebleus_however_they_are_split(kind):
    import random

    import sacrebleu
    from fairseq import metrics as meters

    from fairseq_ext import metrics

    generator, words = random.Random(0), ["Ein", "Hund,", "läuft", "im", "Park.", "猫"]
    hypotheses, references = (
        [" ".join(generator.choices(words, k=generator.randrange(12))) for _ in range(60)]
        for _ in range(2)
    )
    places = [generator.randrange(-1, 2) for _ in range(60)]
    statistic = getattr(metrics, kind.title())(kind, groups=["a", "b", "unseen"], digits=6)
    with meters.aggregate(new_root=True) as found:
        for part in (slice(0, 0), slice(0, 7), slice(7, 60)):
            output = statistic.encode({kind: (hypotheses[part], references[part], places[part])})
            metrics.log([statistic], [output])
    expected = {}
    for name, wanted in ((kind, (-1, 0, 1)), (f"{kind}_a", (0,)), (f"{kind}_b", (1,))):
        own, theirs = (
            [x for x, place in zip(texts, places) if place in wanted]
            for texts in (hypotheses, references)
        )
        expected[name] = getattr(sacrebleu, f"corpus_{kind}")(own, [theirs]).score
    assert dict(found.get_smoothed_values()) == pytest.approx(expected, abs=1e-6)
    each = getattr(sacrebleu, f"sentence_{kind}")
    assert statistic.sentence_scores(hypotheses, references) == [
        each(x, [y]).score for x, y in zip(hypotheses, references)
    ]
