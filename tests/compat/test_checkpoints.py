import argparse
import fractions
import os
from pickle import UnpicklingError

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils, meters
from omegaconf import OmegaConf

from fairseq_ext.compat.checkpoints import TRUSTED, safe_load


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
