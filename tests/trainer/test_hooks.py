"""What a criterion is told, and what it may leave to the base class."""

import re

import pytest
import torch
from torch import nn

from fairseq_ext.adapters.model import inside_forward
from fairseq_ext.adapters.trainer import Step
from fairseq_ext.criterions import Criterion, CriterionConfig
from tests.support import scripted
from tests.support.catalogue import SCRIPTED
from tests.support.commands import TRANSFORMER, assert_ranks_agree, assert_same_weights, train
from tests.support.models import build
from tests.support.processes import assert_success, launch


def draw(**place):
    return float(torch.rand((), generator=Step(**place).generator()))


def test_noise_is_a_pure_function_of_the_seed_and_the_place():
    places = [
        {"_seed": seed, "num_updates": update, "micro_batch": micro_batch}
        for seed in (1, 2)
        for update in (0, 1)
        for micro_batch in (0, 1)
    ]
    first = [draw(**place) for place in places]
    torch.manual_seed(5)
    assert [draw(**place) for place in places] == first and len(set(first)) == len(places)


def test_outside_the_trainer_the_count_is_the_models(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion fused_cross_entropy")
    model.set_num_updates(7)
    criterion(model, sample)
    assert criterion.step.num_updates == Criterion.num_updates(model) == 7
    assert criterion.step.group is None and not criterion.step.is_dummy_batch


@pytest.mark.parametrize(("name", "own"), [("step", 3), ("head", nn.Linear(1, 1))])
def test_a_subclass_that_takes_a_name_of_the_base_is_told(data, name, own):
    criterion = Criterion(CriterionConfig(), build(data, TRANSFORMER).task)
    with pytest.raises(AttributeError, match=f"sets self.{name}, which is Criterion's own"):
        setattr(criterion, name, own)


def call_without_net_input():
    torch.distributed.init_process_group("gloo")
    model = scripted.Scripted()
    model.weight = nn.Parameter(torch.ones(2))
    wrapper = nn.parallel.DistributedDataParallel(model)
    # As on a GPU, where DDP moves the inputs before it passes them on.
    wrapper.device_ids, wrapper.device_type = [0], "cpu"
    inside_forward(wrapper, {}, lambda inner: inner.weight.sum()).backward()
    assert model.weight.grad.tolist() == [1, 1]


def test_a_sample_without_net_input_under_ddp():
    assert_success(launch(call_without_net_input, ranks=2))


def test_a_clip_model_with_a_trainable_bias(job, tmp_path):
    flags = "--contrastive-loss clip --max-update 3 --no-save"
    assert_ranks_agree(job("contrastive", tmp_path, flags, ranks=2))


def test_a_task_whose_logs_cannot_be_summed(data, tmp_path):
    def seen(criterion):
        flags = f"--task unsummable_translation --criterion {criterion} --max-update 1 --no-save"
        run = train(data, tmp_path, flags, user_dir=SCRIPTED, ranks=2)
        return re.findall("SEEN.*", run.log), run.column("loss", "valid")

    ours = seen("fused_cross_entropy")
    assert ours == seen("cross_entropy") and len(ours[0]) == 2


def binarise_around_the_model():
    from fairseq.tasks import FairseqTask

    from tests.adapters.test_output_layer import binarise_around

    build_model = FairseqTask.build_model

    def build_with_hooks(*args, **kwargs):
        model = build_model(*args, **kwargs)
        binarise_around(model.decoder.output_projection, model)
        return model

    FairseqTask.build_model = build_with_hooks


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp"])
def test_the_models_own_hooks_run_once_per_pass_under_ddp(data, tmp_path, backend):
    flags = f"--ddp-backend {backend} --max-update 2 --no-save --criterion"
    ours, stock = (
        train(data, tmp_path, f"{flags} {name}", ranks=2, prelude=[binarise_around_the_model])
        for name in ("fused_cross_entropy", "cross_entropy")
    )
    assert_same_weights(ours.weights, stock.weights)
