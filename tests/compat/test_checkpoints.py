import argparse
import fractions
import os
from pickle import UnpicklingError

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils, meters
from omegaconf import OmegaConf

from fairseq_ext import predict
from fairseq_ext.compat.checkpoints import TRUSTED, safe_load
from tests.support.commands import ON_MAIN, TRANSFORMER
from tests.support.models import build


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_what_fairseq_has_stored_opens(tmp_path, zipped):
    state = {
        "args": argparse.Namespace(arch="transformer"),
        "cfg": OmegaConf.create({"optimization": {"lr": [0.1]}}),
        "meter": meters.AverageMeter(),
        "bleu": [np.array(3), np.float64(0.5), np.arange(3, dtype=np.float32)],
    }
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=zipped)
    loaded = safe_load(tmp_path / "old.pt")
    assert (loaded["args"], loaded["cfg"]) == (state["args"], state["cfg"])
    assert loaded["meter"].count == 0
    assert repr(loaded["bleu"]) == repr(state["bleu"])


@pytest.mark.skipif(ON_MAIN, reason="it asks torch to unpickle anything")
def test_code_in_a_checkpoint_does_not_run(tmp_path):
    torch.save({"model": MakesAFolder(tmp_path / "made")}, tmp_path / "bad.pt")
    with pytest.raises(UnpicklingError, match=r"bad.pt was not loaded: it needs \w+\.mkdir"):
        checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "bad.pt"))
    assert not (tmp_path / "made").exists()


def test_the_user_can_trust_a_class(tmp_path, monkeypatch):
    torch.save(fractions.Fraction(1, 3), tmp_path / "own.pt")
    with pytest.raises(UnpicklingError, match=f"set {TRUSTED}=fractions.Fraction"):
        safe_load(tmp_path / "own.pt")
    monkeypatch.setenv(TRUSTED, "fractions.Fraction")
    assert safe_load(tmp_path / "own.pt") == fractions.Fraction(1, 3)
    monkeypatch.setenv(TRUSTED, "fractions.Typo")
    with pytest.raises(UnpicklingError, match="cannot be imported"):
        safe_load(tmp_path / "own.pt")


def test_the_allow_list_is_as_it_was_afterwards(tmp_path):
    torch.save(argparse.Namespace(), tmp_path / "a.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        safe_load(tmp_path / "a.pt")
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize("kept", [0, 3, 500, -40])
def test_a_truncated_checkpoint_is_named_and_left_alone(tmp_path, kept):
    path = tmp_path / "cut.pt"
    torch.save({"model": torch.zeros(1000)}, path)
    remains = path.read_bytes()[:kept]
    path.write_bytes(remains)
    with pytest.raises(UnpicklingError, match=r"cut.pt is truncated"):
        checkpoint_utils.load_checkpoint_to_cpu(str(path))
    assert path.read_bytes() == remains


def test_a_device_error_is_not_blamed_on_the_file(tmp_path):
    torch.save(torch.ones(1), tmp_path / "sound.pt")
    with pytest.raises(RuntimeError, match=r"CUDA device"):
        safe_load(tmp_path / "sound.pt", map_location="cuda:99")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_newer_pickle_protocol_is_named(tmp_path, zipped):
    path = tmp_path / "new.pt"
    torch.save({"a": 1}, path, pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UnpicklingError, match="saved with pickle protocol 4 or later"):
        safe_load(path)


@pytest.mark.parametrize("kept", [1, 20, 200, -40])
def test_a_truncated_file_of_the_older_format(tmp_path, kept):
    path = tmp_path / "cut.pt"
    torch.save({"model": torch.zeros(1000)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UnpicklingError, match=r"cut.pt is truncated"):
        safe_load(path)


@pytest.mark.parametrize(
    ("content", "held"),
    [
        (torch.ones(2), "a bare Tensor"),
        (torch.nn.Linear(1, 1).state_dict(), r"a bare state dict, .* \(weight, bias\)"),
        ({"model": {}}, "weights but no config"),
    ],
)
def test_what_is_no_checkpoint_is_called_what_it_is(data, tables, tmp_path, content, held):
    torch.save(content, path := tmp_path / "bare.pt")
    message = f"bare.pt is not a fairseq checkpoint: it holds {held}"
    with pytest.raises(ValueError, match=message):
        predict(path, tables / "test.csv", tmp_path / "out.tsv")
    with pytest.raises(ValueError, match=message):
        build(data, f"{TRANSFORMER} --criterion fused_distillation --teacher-path {path}")


def test_a_torch_that_refuses_the_older_format_gets_the_way_out(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise UnpicklingError("Cannot use it with a checkpoint that is not in the zipfile format")

    monkeypatch.setattr(torch, "load", refuse)
    with pytest.raises(UnpicklingError, match=r"before PyTorch 1\.6.*fairseq-ext average"):
        safe_load(tmp_path / "old.pt")
