import shutil

import pytest
import torch
from fairseq import checkpoint_utils

from tests.support.commands import TRANSFORMER, assert_ranks_agree, assert_same_weights, train
from tests.support.models import build

DISTILL = (
    "--criterion fused_distillation --label-smoothing 0.1 --distill-alpha 0.3 "
    "--distill-temperature 2"
)


def test_the_teacher_follows_the_student_and_is_not_stored(data, teacher):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {DISTILL} --teacher-path {teacher}")
    expected = criterion(model, sample)[0]
    assert not criterion.state_dict() and not list(criterion.parameters())
    assert criterion(model.double(), sample)[0].item() == pytest.approx(expected.item(), rel=1e-5)
    (frozen,) = criterion._teacher.models(model)
    assert next(frozen.parameters()).dtype == torch.float64


def test_two_ranks_equal_one_process(data, teacher, tmp_path):
    flags = f"{DISTILL} --teacher-path {teacher} --max-epoch 2"
    single = train(data, tmp_path, f"{flags} --update-freq 2")
    for backend in ("legacy_ddp", "pytorch_ddp"):
        ranks = train(data, tmp_path / backend, f"{flags} --ddp-backend {backend}", ranks=2)
        assert_ranks_agree(ranks)
        assert_same_weights(ranks.weights, single.weights)
    state = checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "checkpoint_last.pt"))
    assert state["criterion"] is None and not any("lstm" in name for name in state["model"])


def test_a_teacher_with_another_dictionary_is_refused(data, teacher, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    first, second, *rest = (other / "dict.tgt.txt").read_text().splitlines(keepends=True)
    (other / "dict.tgt.txt").write_text("".join([second, first, *rest]))
    message = (
        f"target dictionary: at index 4 it has '{first.split()[0]}' and the student has "
        f"'{second.split()[0]}'"
    )
    with pytest.raises(ValueError, match=message):
        build(other, f"{TRANSFORMER} {DISTILL} --teacher-path {teacher}")


def test_a_missing_teacher_is_named(data, teacher, tmp_path):
    with pytest.raises(ValueError, match="--teacher-path must name a checkpoint file, got None"):
        build(data, f"{TRANSFORMER} {DISTILL}")
    with pytest.raises(ValueError, match="give the folder that has them as --teacher-data"):
        build(data, f"{TRANSFORMER} {DISTILL} --teacher-path {teacher} --teacher-data {tmp_path}")
