"""`fused_<name>` against `<name>`, whose code it runs."""

import copy
import gc
import importlib
import inspect
import logging
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import fairseq
import pytest
import torch
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.logging.meters import AverageMeter

from fairseq_ext.compat import SWITCH
from fairseq_ext.compat.presets import CRITERIONS
from fairseq_ext.criterions._known_stock import is_known_stock
from fairseq_ext.functional._deferred import weights
from tests.support import faults
from tests.support.commands import (
    DECODER,
    ENCODER,
    NO_CASE,
    ON_MAIN,
    ROOT,
    TRAINING,
    TRANSFORMER,
    assert_ranks_agree,
    assert_same_weights,
    execute,
    run,
    train,
)
from tests.support.models import (
    CMLM,
    HUBERT,
    LSTM,
    MASKED_LM,
    SPEECH,
    WAV2VEC,
    assert_same_loss,
    build,
    folder_for,
)
from tests.support.references import Operations, live_bytes
from tests.support.tables import CLASSIFIER

UNEDITED = ROOT / "tests/support/unedited"
FUSED = "head is fused"
OWN_NAME = {"nat_loss", "adaptive_loss"}
SMOOTHED = "label_smoothed_cross_entropy"
ACCURATE = "--label-smoothing 0.1 --report-accuracy"
CONVOLUTIONS = "--encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8"
KERNELS = "--encoder-kernel-size-list [3] --decoder-kernel-size-list [3]"
# The criterion, its flags with the model's, and what the log says of the head.
CASES = {
    "transformer": (SMOOTHED, f"{TRANSFORMER} {ACCURATE} --ignore-prefix-size 1", FUSED),
    "lstm": ("cross_entropy", f"{LSTM} --share-decoder-input-output-embed", FUSED),
    "lightconv": (
        SMOOTHED,
        f"--arch lightconv {ENCODER} --decoder-embed-dim 16 --decoder-layers 1 {KERNELS}",
        FUSED,
    ),
    "fconv": (
        "cross_entropy",
        f"--arch fconv {CONVOLUTIONS} --encoder-layers [(8,3)] --decoder-layers [(8,3)]",
        FUSED,
    ),
    "alignment": (
        f"{SMOOTHED}_with_alignment",
        f"--arch transformer_align {ENCODER} {DECODER} --alignment-layer 0 --load-alignments",
        FUSED,
    ),
    "masked": ("masked_lm", MASKED_LM, FUSED),
    "joint": (f"{SMOOTHED}_with_ctc", f"{SPEECH} {ACCURATE}", FUSED),
    "cmlm": ("nat_loss", f"{CMLM} --label-smoothing 0.1", FUSED),
    "nat": ("nat_loss", CMLM.replace("cmlm", "nonautoregressive"), FUSED),
    "iterative": ("nat_loss", CMLM.replace("cmlm", "iterative_nonautoregressive"), FUSED),
    "crf": ("nat_loss", CMLM.replace("cmlm", "nacrf") + " --crf-beam-approx 4", FUSED),
    "adaptive": (
        "adaptive_loss",
        f"{LSTM} --adaptive-softmax-cutoff 10 --ddp-backend legacy_ddp",
        "has no F.linear",
    ),
    "hubert": ("hubert", HUBERT, "no tensor of all candidates"),
    "wav2vec": ("wav2vec", f"{WAV2VEC} --infonce", "has no F.linear"),
    "ctc": ("ctc", "", "index_put|__setitem__"),
    "classes": ("sentence_prediction", f"{CLASSIFIER} --num-classes 3", "has no F.linear"),
}


@pytest.fixture
def unedited():
    """Not at the top: a command that imports this module registers them from its --user-dir."""
    importlib.import_module("tests.support.unedited")


def under_another_name():
    """Our drop-ins have the names `fused_<name>` of some."""
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, register_criterion

    import fairseq_ext  # noqa: F401

    for name in {case[0] for case in CASES.values()} & CRITERION_REGISTRY.keys() - OWN_NAME:
        copied = type(f"Copy of {name}", (CRITERION_REGISTRY[name],), {})
        register_criterion(f"stock_{name}", CRITERION_DATACLASS_REGISTRY.get(name))(copied)


def assert_same_run(ours, theirs, tolerance=2e-5):
    assert_same_weights(ours.weights, theirs.weights, tolerance)
    for tag in ("train_inner", "valid"):
        for one, two in zip(ours.records(tag), theirs.records(tag), strict=True):
            untimed = [key for key in two if not re.search("wps|ups|wall", key)]
            untimed = [key for key in untimed if isinstance(two[key], float)]
            assert one.keys() == two.keys()
            assert [one[key] for key in untimed] == pytest.approx(
                [two[key] for key in untimed], abs=2e-3, rel=100 * tolerance
            )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled("transformer|fconv|joint|cmlm|adaptive|hubert")
def test_fairseqs_criterions_against_themselves(data, tables, recogniser, tmp_path, case):
    if ON_MAIN and case in ("hubert", "wav2vec"):
        pytest.skip("no run repeats its masks there")
    name, model, said = CASES[case]
    model = model or recogniser("wav2vec", "big")
    folder = tables / "data" if case == "classes" else folder_for(data, model)
    name = name if name in OWN_NAME else f"stock_{name}"
    flags = "--max-update 3 --lr 0.01 --dropout 0.1 --no-save --data-buffer-size 0 --criterion"
    ours, theirs = (
        train(folder, tmp_path, f"{flags} {x}", model=model, prelude=[under_another_name])
        for x in (f"fused_{name}", name)
    )
    assert_same_run(ours, theirs)
    assert re.search(f"the model's head .*({said.removeprefix('head ')})", ours.log)
    assert said != FUSED or "logits path" not in ours.log


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp", "unused", "fully_sharded"])
@pytest.mark.parametrize("name", ["nat_loss", "two_passes"])
@pytest.mark.sampled("nat_loss-(unused|fully)|two_passes-pytorch")
def test_two_ranks_of_which_one_runs_out_of_batches(data, tmp_path, name, backend):
    flags = f"--ddp-backend {backend}".replace("unused", "pytorch_ddp --find-unused-parameters")
    flags += " --batch-size 6 --max-update 5 --lr 0.01 --no-save --criterion"
    how = {"model": CMLM if name == "nat_loss" else TRANSFORMER, "user_dir": UNEDITED, "ranks": 2}
    how["prelude"] = [faults.stand_in_for_cuda] * (backend == "fully_sharded")
    ours, theirs = (train(data, tmp_path, f"{flags} {x}", **how) for x in (f"fused_{name}", name))
    assert_same_run(ours, theirs)
    assert FUSED in ours.log and "logits path" not in ours.log
    if backend != "fully_sharded":
        assert_ranks_agree(ours)


def test_a_decoder_whose_weight_fsdp_frees(data, tmp_path):
    flags = "--ddp-backend fully_sharded --max-update 2 --lr 0.01 --no-save --criterion"
    how = {
        "user_dir": UNEDITED,
        "ranks": 2,
        "prelude": [faults.stand_in_for_cuda, wrap_the_decoder],
    }
    ours, theirs = (
        train(data, tmp_path, f"{flags} {x}", **how) for x in ("fused_unedited", "unedited")
    )
    assert_same_run(ours, theirs)
    assert "logits path" in ours.log


def wrap_the_decoder():
    from fairseq.distributed import fsdp_wrap
    from fairseq.models.transformer import TransformerModel

    build_decoder = TransformerModel.build_decoder
    TransformerModel.build_decoder = lambda *args: fsdp_wrap(build_decoder(*args), min_num_params=0)


@pytest.mark.parametrize("precision", ["--fp16", "--amp"])
def test_in_half_precision(data, tmp_path, precision):
    flags = (
        f"{precision} --fp16-init-scale 4 {ACCURATE} --max-update 3 --lr 0.01 --no-save --criterion"
    )
    how = {"user_dir": UNEDITED, "prelude": [faults.amp_on_cpu]}
    ours, theirs = (
        train(data, tmp_path, f"{flags} {x}", **how) for x in ("fused_unedited", "unedited")
    )
    assert (
        ours.column("loss") == pytest.approx(theirs.column("loss"), abs=0.01) and FUSED in ours.log
    )
    assert ours.column("gnorm") == pytest.approx(theirs.column("gnorm"), rel=0.01)


def test_a_running_job_switches_either_way(data, tmp_path):
    def fit(folder, name, updates):
        flags = (
            f"--optimizer adam --adam-eps 1e-2 --lr 0.005 --max-update {updates} --criterion {name}"
        )
        return train(data, folder, flags, user_dir=UNEDITED)

    for updates, name in enumerate(["two_passes", "fused_two_passes", "two_passes"], 1):
        switched = fit(tmp_path, name, updates)
    assert_same_weights(switched.weights, fit(tmp_path / "plain", "two_passes", 3).weights, 1e-5)


def test_the_log_names_what_built_the_logits(data, tmp_path):
    flags = "--criterion fused_two_passes --agreement 1 --max-update 2 --no-save"
    (line,) = re.findall(".*head.*mean.*", train(data, tmp_path, flags, user_dir=UNEDITED).log)
    file, number = re.search(r"logits path: mean at (\S+):(\d+) built its logits", line).groups()
    assert ".mean(0)" in (ROOT / file).read_text().splitlines()[int(number) - 1]


@pytest.mark.sampled(NO_CASE)
@pytest.mark.parametrize("first", ["", "import fairseq_ext", "from fairseq.criterions import *"])
def test_whichever_is_imported_first(data, tmp_path, first):
    package = shutil.copytree(UNEDITED, tmp_path / "theirs")
    source = (package / "__init__.py").read_text()
    if first.startswith("from"):  # it then holds fairseq's own `register_criterion`
        source = source.replace("\n\n\n@", "\nimport fairseq_ext\n\n\n@", 1)
    (package / "__init__.py").write_text(f"{first}\n{source}")
    flags = f"{TRAINING} {TRANSFORMER} --user-dir {package} --max-update 1 --save-dir {tmp_path}"
    assert FUSED in execute(f"fairseq-train {data} {flags} --criterion fused_two_passes").stdout


def test_the_users_own_user_dir_is_enough(data, tmp_path):
    flags = f"{TRAINING} {TRANSFORMER} --user-dir {UNEDITED} --max-update 1 --save-dir {tmp_path}"
    command = f"fairseq-train {data} {flags} --criterion fused_two_passes"
    assert FUSED in execute(command).stdout
    validate = (
        f"{data} --task translation --path {tmp_path}/checkpoint_last.pt --user-dir {UNEDITED}"
    )
    validate += " --batch-size 8 --cpu"
    assert FUSED in run("validate", validate, env={SWITCH: "own-user-dir"}).log
    assert (
        "KeyError" in run("validate", validate, env={SWITCH: "spawned-criterions"}, check=False).log
    )


def test_under_hydra(data, tmp_path):
    preset = (ROOT / "fairseq_ext/presets/fused_cross_entropy.yaml").read_text()
    (tmp_path / "plain.yaml").write_text(preset.replace("  running_statistics: false\n", ""))
    options = (
        f"--config-dir {tmp_path} --config-name plain "
        f"criterion._name=fused_unedited +criterion.label_smoothing=0.5 "
        f"common.user_dir={UNEDITED} "
        f"task.data={data} optimization.max_update=1 checkpoint.no_save=true "
        f"hydra.run.dir={tmp_path}"
    )
    log = run("hydra-train", options).log
    assert FUSED in log and "'label_smoothing': 0.5" in log


def test_a_model_that_asks_for_the_criterions_name(data, tmp_path):
    flags = "--adaptive-softmax-cutoff 10 --criterion fused_adaptive_loss --max-update 1"
    flags += " --ddp-backend legacy_ddp"
    fit = partial(train, data, tmp_path, flags, model=LSTM, check=False)
    assert "AssertionError" in fit(env={SWITCH: "criterion-names"}).log and fit().records()
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    assert type(state["cfg"]["model"].criterion) is str


def register_that_name():
    from fairseq.criterions import register_criterion

    stock = CRITERION_REGISTRY["nat_loss"]
    register_criterion("fused_nat_loss", getattr(stock, "__dataclass"))(type("Mine", (stock,), {}))


def test_a_name_of_the_users_own_comes_first(data, tmp_path):
    log = train(
        data,
        tmp_path,
        "--criterion fused_nat_loss --max-update 1",
        model=CMLM,
        prelude=[register_that_name],
    ).log
    assert "criterion: Mine" in log and FUSED not in log


def test_a_small_head_is_left_alone(data, caplog):
    caplog.set_level(logging.INFO)
    task, model, criterion, sample = build(data, f"{CMLM} --criterion fused_nat_loss")
    outputs = []
    model.register_forward_hook(lambda *call: outputs.append(call[2]))
    task.valid_step(sample, model, criterion)
    assert (
        type(outputs[0]["length"]["out"]) is torch.Tensor is not type(outputs[0]["word_ins"]["out"])
    )
    assert caplog.text.count("the model's head") == 1


def test_logits_that_are_built_after_a_use_are_soon_not_deferred(data, unedited):
    flags = f"{TRANSFORMER} --agreement 1 --criterion"
    _, model, ours, sample = build(data, f"{flags} fused_two_passes")
    stock = build(data, f"{flags} two_passes").criterion

    def products(criterion):
        with Operations() as operations:
            criterion(model, sample)[0].backward()
        return operations.multiply_adds

    wasteful = [products(ours) > products(stock) for _ in range(14)]
    assert [batch for batch, wasted in enumerate(wasteful) if wasted] == [0, 1, 4, 11]


@pytest.mark.parametrize("name", ["fused_unedited", "label_smoothed_cross_entropy_r3f"])
def test_an_update_copies_no_weight(data, unedited, name):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion {name}")
    gc.collect(), gc.disable()
    try:
        before = len(weights.borrowed)
        loss = criterion(model, sample)[0]
        assert len(weights.borrowed) == before + 1
        loss.backward()
        del loss
        assert len(weights.borrowed) == before
    finally:
        gc.enable()


def test_a_method_that_a_task_calls_in_place_of_forward(data, unedited, caplog):
    caplog.set_level(logging.INFO)
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion fused_unedited")
    criterion.learn(model, sample)
    assert FUSED in caplog.text and model.decoder.output_projection.weight.grad.any()


def test_a_criterion_that_takes_more_arguments(data, unedited, caplog):
    _, model, fused, sample = build(data, f"{TRANSFORMER} --criterion fused_told_the_update")
    stock = build(data, f"{TRANSFORMER} --criterion {SMOOTHED}").criterion
    with caplog.at_level(logging.INFO):
        losses = fused(model, [sample], update_num=3)[0], fused(model, sample, 3, True)[0]
    for loss in losses:
        assert_same_loss(loss, 3 * stock(model, sample)[0], model)
    assert FUSED in caplog.text and "logits path" not in caplog.text


def test_200_updates_with_a_log_that_is_not_detached_leak_nothing(data, unedited):
    def growth(name, updates):
        _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion {name}", sentences=2)
        gc.freeze()
        optimizer, meter, sizes = torch.optim.SGD(model.parameters(), lr=1e-3), AverageMeter(), []
        for count in (2, updates):
            for _ in range(count):
                loss, _, log = criterion(model, sample)
                loss.backward(), meter.update(log["loss"]), optimizer.step()
            sizes.append(live_bytes())
        return sizes[1] - sizes[0]

    assert growth("fused_careless", 200) <= growth("careless", 2) == 0


def test_a_fused_criterion_is_of_its_own_class_and_can_be_copied(data, unedited, caplog):
    caplog.set_level(logging.INFO)
    task, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion fused_careless")
    assert type(criterion) is CRITERION_REGISTRY["careless"]
    twin, criterion.eps = copy.deepcopy(criterion, {id(task): task}), 0.5
    assert twin(model=model, sample=sample)[0] != criterion(model, sample)[0]
    assert caplog.text.count(FUSED) == 2


def edit_stock(*changes):
    """As in a project's own copy of fairseq."""
    module = sys.modules[CRITERION_REGISTRY[SMOOTHED].__module__]
    source = Path(module.__file__).read_text()
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    Path("edited.py").write_text(source)
    registries = fairseq.registry.REGISTRIES["criterion"]
    del registries["registry"][SMOOTHED], registries["dataclass_registry"][SMOOTHED]
    cells = inspect.getclosurevars(inspect.unwrap(fairseq.criterions.register_criterion)).nonlocals
    cells["REGISTRY_CLASS_NAMES"].discard("LabelSmoothedCrossEntropyCriterion")
    spec = importlib.util.spec_from_file_location(module.__name__, Path("edited.py").resolve())
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def replace_stocks_function():
    module = sys.modules[CRITERION_REGISTRY[SMOOTHED].__module__]
    loss = module.label_smoothed_nll_loss
    module.label_smoothed_nll_loss = lambda *x, **how: [2 * part for part in loss(*x, **how)]


OWN_FLAG = "    boost: float = field(default=1.0, metadata={'help': ''})\n    sentence_avg: bool"
EDITS = {
    "a flag": partial(
        edit_stock,
        ("    sentence_avg: bool", OWN_FLAG),
        ("report_accuracy=False,", "report_accuracy=False, boost=1.0,"),
        ("self.eps = label_smoothing", "self.eps = label_smoothing * boost"),
    ),
    "a function": replace_stocks_function,
    "a comment": partial(edit_stock, ("Compute the loss", "Find the loss"), ("# Copy", "# A copy")),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.sampled("flag|comment")
def test_a_copy_that_has_edited_stocks_criterion_gets_its_own_code(data, tmp_path, edit):
    flags = f"--label-smoothing 0.1 {'--boost 5' * (edit == 'a flag')} --max-update 2 --no-save"
    ours, theirs = (
        train(data, tmp_path, f"{flags} --criterion {x}", prelude=[EDITS[edit]], user_dir=None)
        for x in (f"fused_{SMOOTHED}", SMOOTHED)
    )
    assert_same_weights(ours.weights, theirs.weights)
    assert FUSED in ours.log and ours.log.count("runs its own code") == (edit != "a comment")


def test_an_edit_to_the_function_that_masked_lm_calls_counts_too(monkeypatch):
    stock, helpers = CRITERION_REGISTRY["masked_lm"], sys.modules["fairseq.modules.cross_entropy"]
    assert is_known_stock(stock)
    for owner, name in ((fairseq.modules, "cross_entropy"), (helpers, "_cross_entropy_pytorch")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: 0)
            assert not is_known_stock(stock)


def test_every_drop_in_stands_for_a_criterion_that_is_known():
    fused = [name for name in CRITERIONS if name.removeprefix("fused_") != name]
    stock = [name for name in fused if name.removeprefix("fused_") in CRITERION_REGISTRY]
    assert len(stock) >= 6 and not any("fuses" in vars(CRITERION_REGISTRY[x]) for x in stock)
