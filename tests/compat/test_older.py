"""Older copies and newer Pythons, on the installed fairseq with their faults written into it.

`make test FAIRSEQ=checkout` runs the whole suite on a real copy.
"""

import multiprocessing
import shutil
import sys
from argparse import Namespace
from types import ModuleType, SimpleNamespace
from typing import Optional

import pytest
import torch
from fairseq import metrics, utils
from fairseq.tasks import fairseq_task

from fairseq_ext.compat import SWITCH, older, python_versions
from fairseq_ext.metrics import Chrf
from tests.support.commands import NO_CASE, TRAINING, TRANSFORMER, USER_DIR, execute, run
from tests.support.copies import FOLDER

FAULTS = {
    "older-collections": ("optim/lr_scheduler/__init__.py", "from collections import Collection"),
    "older-numpy": ("data/indexed_dataset.py", "import numpy; numpy.float"),
}


@pytest.fixture(scope="module")
def too_old(tmp_path_factory):
    """The environment of a copy that has both faults, and no folder `distributed`."""
    root = tmp_path_factory.mktemp("copy")
    copy = shutil.copytree(FOLDER, root / "fairseq", ignore=shutil.ignore_patterns("examples"))
    (root / "elsewhere").mkdir()
    (copy / "distributed").rename(root / "elsewhere/distributed")
    moved = ("__init__.py", f"__path__.append({str(root / 'elsewhere')!r})")
    for name, line in (*FAULTS.values(), moved):
        (copy / name).write_text(f"{line}\n{(copy / name).read_text()}")
    return {"PYTHONPATH": str(root)}


def test_a_copy_that_is_too_old_imports_and_says_so(too_old, data):
    code = (
        "import collections, numpy, fairseq_cli.train as train;"
        "assert not hasattr(collections, 'Collection') and not hasattr(numpy, 'float');"
        "print('imported'); train.cli_main()"
    )
    log = execute(f'python -c "{code}" {data} --criterion fused_ctc', env=too_old, check=False)
    assert "imported" in log.stdout
    assert "is too old for fairseq-ext's criterions" in log.stdout.splitlines()[-1]


@pytest.mark.sampled(NO_CASE)
def test_its_own_criterions_still_train(too_old, data):
    flags = f"{TRAINING} {TRANSFORMER} --max-update 1 --no-save --disable-validation"
    assert "done training" in execute(f"fairseq-train {data} {flags}", env=too_old).stdout


@pytest.mark.parametrize("repair", FAULTS)
@pytest.mark.sampled(NO_CASE)
def test_it_does_not_import_without_the_repair(too_old, repair):
    log = execute("python -c 'import fairseq'", env={**too_old, SWITCH: repair}, check=False)
    assert log.returncode and FAULTS[repair][1] in log.stdout


def refuses_what_is_imported(args):
    raise ImportError(f"{args.user_dir} is not globally unique")


def test_a_user_dir_that_is_imported_already_is_accepted(tmp_path):
    """The repair "older-user-dir"."""
    module = ModuleType("utils")
    module.import_user_module = refuses_what_is_imported
    assert older.accept_imported_user_dir(module)
    module.import_user_module(Namespace(user_dir=str(USER_DIR)))
    utils.import_user_module(Namespace(user_dir=str(USER_DIR)))
    with pytest.raises(ImportError, match="globally unique"):
        module.import_user_module(Namespace(user_dir=str(tmp_path / "fairseq_ext")))


class AddsInPlace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_conv = torch.nn.Conv1d(2, 2, 1)

    def forward(self, x):
        x_conv = self.pos_conv(x)
        x += x_conv
        return x.sum()


def test_positions_that_are_added_in_place_have_a_gradient():
    """The repair "older-wav2vec"."""
    with pytest.raises(RuntimeError, match="inplace operation"):
        AddsInPlace()(torch.ones(2, 3)).backward()
    assert older.keep_convolved_input(SimpleNamespace(TransformerEncoder=AddsInPlace))
    (model := AddsInPlace())(torch.ones(2, 3)).backward()
    assert model.pos_conv.weight.grad.unique().tolist() == [3]


def test_a_second_task_does_not_get_the_first_ones_dictionary():
    class Shared(fairseq_task.StatefulContainer):
        _state, _factories = {}, {}
        __init__ = object.__init__

    first = SimpleNamespace(state=Shared())
    first.state.add_factory("dictionary", lambda: "first")
    older.keep_task_state_apart(first)
    (second := Shared()).merge_state_dict({"dictionary": "second"})
    assert (first.state.dictionary, second.dictionary) == ("first", "second")


def test_an_optional_flag_gets_its_type():
    """The repair "optional-types". From Python 3.14 on, fairseq gives a union back as it is."""
    module = ModuleType("utils")
    module.interpret_dc_type = lambda kind: kind
    assert python_versions.read_optional_types(module)
    kinds = [Optional[int], Optional[list[str]], float]  # noqa: UP045
    assert list(map(module.interpret_dc_type, kinds)) == [int, list[str], float]


def test_workers_are_forked_from_python_3_14_on(monkeypatch):
    """The repair "forked-workers"."""
    module = SimpleNamespace(torch=torch)
    monkeypatch.setattr(sys, "version_info", (3, 14))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "forkserver")
    assert python_versions.fork_loader_workers(module)
    make = module.torch.utils.data.DataLoader
    assert list(make([1], num_workers=1, collate_fn=lambda _: "not picklable")) == ["not picklable"]
    assert make([1], num_workers=1).multiprocessing_context.get_start_method() == "fork"
    assert make([1], num_workers=0).multiprocessing_context is None


@pytest.mark.parametrize(("launchers", "forked"), [("fork", True), ("spawn", False)])
def test_a_spawned_ranks_workers_start_as_its_launchers_would(monkeypatch, launchers, forked):
    module = SimpleNamespace(torch=torch)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: launchers)
    assert python_versions.fork_loader_workers(module)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "spawn")
    make = module.torch.utils.data.DataLoader
    assert make([1], num_workers=1).multiprocessing_context is None  # no rank: the user's choice
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    assert (make([1], num_workers=1).multiprocessing_context is not None) == forked


@pytest.mark.parametrize(
    ("off", "said"), [("", "has it: False"), ("torch-script", "has no attribute 'script'")]
)
@pytest.mark.sampled("has it")
def test_fairseq_imports_on_a_torch_with_no_script(off, said):
    code = "import torch; vars(torch.jit).pop('script', 0); import fairseq;"
    code += "print('has it:', hasattr(torch.jit, 'script'))"
    assert said in execute(f'python -c "{code}"', env={SWITCH: off}, check=False).stdout


def test_sums_are_logged_by_a_copy_that_has_no_meter_for_them():
    names = {name: x for name, x in vars(metrics).items() if name != "log_scalar_sum"}
    with metrics.aggregate(new_root=True) as meters:
        for value in (1.04, 2, 4):
            older.with_sums(SimpleNamespace(**names)).log_scalar_sum("words", value, round=1)
    assert meters.get_smoothed_values() == {"words": 7.0}


def test_sacrebleu_1_is_named(monkeypatch):
    monkeypatch.setattr("fairseq_ext.metrics._text.version", lambda _: "1.5.1")
    with pytest.raises(ValueError, match=r"chrf needs sacrebleu 2, and 1\.5\.1 is installed"):
        Chrf("chrf")._check_usable()


def test_presets_are_found_by_name_after_the_users_own(tmp_path):
    name = "--config-name fused_rdrop --cfg job"
    assert "_name: fused_rdrop" in run("hydra-train", name).log
    assert "fused_rdrop" not in run("hydra-train", name, env={SWITCH: "hydra-presets"}).log
    (tmp_path / "fused_rdrop.yaml").write_text("criterion: {_name: mine}")
    assert "_name: mine" in run("hydra-train", f"--config-dir {tmp_path} {name}").log
