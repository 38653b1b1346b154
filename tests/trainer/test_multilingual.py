"""What docs/multi-gpu.md promises, under both multilingual tasks."""

import ast
import re
from functools import cache

import pytest

from tests.criterions.test_ranks import assert_same_run
from tests.support.catalogue import SCRIPTED
from tests.support.commands import assert_same_weights, resumes_exactly, train
from tests.support.models import MULTILINGUAL

ROUND_ROBIN = "multilingual_translation"
R3F = "--criterion label_smoothed_cross_entropy_r3f --eps 0.05 --report-accuracy --max-epoch 2"


def fit(data, task, folder, flags, **how):
    # 40 sentences a pair make an odd number of batches, so the second rank gets a dummy.
    flags = f"--batch-size 9 --lr 0.02 {flags}"
    return train(data / "multi", folder, flags, model=MULTILINGUAL[task], **how)


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    flags = f"{R3F} --update-freq 2 --no-save"
    return cache(lambda task: fit(data, task, tmp_path_factory.mktemp("alone"), flags))


@pytest.mark.parametrize("task", MULTILINGUAL)
@pytest.mark.parametrize(
    "flags",
    [
        "--ddp-backend legacy_ddp",
        "--ddp-backend pytorch_ddp --find-unused-parameters",
        "--ddp-backend pytorch_ddp --checkpoint-activations",
    ],
)
@pytest.mark.sampled("legacy_ddp-translation|-multilingual")
def test_two_ranks_equal_one_process(data, tmp_path, alone, task, flags):
    assert_same_run(fit(data, task, tmp_path, f"{R3F} {flags} --no-save", ranks=2), alone(task))


@pytest.mark.parametrize("task", MULTILINGUAL)
@resumes_exactly
def test_a_killed_run_resumes(data, tmp_path, alone, task):
    flags = f"{R3F} --save-interval-updates 2"
    fit(data, task, tmp_path, flags, ranks=2, kill_at=3, check=False, die_together=True)
    assert_same_weights(fit(data, task, tmp_path, flags, ranks=2).weights, alone(task).weights)


@pytest.mark.parametrize("task", MULTILINGUAL)
def test_drop_worst_starts_at_its_update(data, tmp_path, task):
    flags = "--criterion fused_label_smoothed_cross_entropy --max-update 4 --no-save"
    plain = fit(data, task, tmp_path, flags).column("loss")
    flags += " --drop-worst-ratio 0.5 --drop-worst-after 2"
    dropping = fit(data, task, tmp_path, flags).column("loss")
    assert dropping[:3] == plain[:3] and dropping[3] < plain[3] - 0.1


@pytest.mark.parametrize("task", MULTILINGUAL)
def test_each_pair_learns_from_the_teachers_model_of_that_pair(data, tmp_path, task):
    fit(data, task, tmp_path, "--max-update 5 --lr 0.5", user_dir=None)
    teacher = tmp_path / "checkpoint_last.pt"
    flags = f"--criterion fused_distillation --teacher-path {teacher} --max-update 2 --no-save"
    copy = fit(data, task, tmp_path / "copy", f"{flags} --finetune-from-model {teacher}")
    assert abs(copy.column("distill_kl")[0]) < 1e-5 < copy.column("distill_kl")[1]
    if task == ROUND_ROBIN:
        train(
            data / "multi",
            tmp_path / "one",
            "--lang-pairs src-tgt --max-update 1",
            model=MULTILINGUAL[task],
            user_dir=None,
        )
        flags += f" --teacher-path {tmp_path}/one/checkpoint_last.pt"
        assert "but not src-alt" in fit(data, task, tmp_path / "other", flags, check=False).log


def steps(outcome):
    return [ast.literal_eval(text) for text in re.findall(r"STEP (\(.*\))", outcome.output)]


def test_what_a_criterion_is_told(data, tmp_path):
    flags, how = (
        "--criterion reports_step --lr 1e-5 --max-epoch 1 --no-save",
        {"user_dir": SCRIPTED},
    )
    ranks = fit(data, ROUND_ROBIN, tmp_path, f"{flags} --update-freq 2", ranks=2, **how)
    first, second = (steps(outcome) for outcome in ranks.outcomes)
    places = [(True, 0, 0, False), (True, 0, 1, False), (True, 1, 0, True), (False, 2, 0, False)]
    assert [told[:-1] for told in second] == [
        (*place, f"models.src-{target}", 2, place[1])
        for place in places
        for target in ("tgt", "alt")
    ]
    # Every call has noise of its own, which one process would give to the same batch.
    noise = [told[-1] for told in first + second if told[0] and not told[3]]
    single = fit(data, ROUND_ROBIN, tmp_path, f"{flags} --update-freq 4", **how)
    assert len(set(noise)) == 10 and set(noise) == {
        x[-1] for x in steps(single.outcomes[0]) if x[0]
    }
    # The task adds its pairs' logs up itself.
    for run in (ranks, single):
        assert set(run.column("peak")) == {7} and set(run.column("first_pair")) == {3}
