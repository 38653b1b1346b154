"""A job is the same on today's Hydra and omegaconf as on those that fairseq was written for."""

import os
import pickle
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import hydra
import pytest
from omegaconf import OmegaConf

from fairseq_ext.compat import SWITCH
from tests.support import configs
from tests.support.commands import ROOT, assert_same_weights, execute, forget_fairseq
from tests.support.processes import assert_success, launch

OLD = Path(sys.prefix, "hydra-1.0")
CHECKPOINT = "checkpoints/checkpoint_last.pt"
pytestmark = pytest.mark.skipif(hydra.__version__.startswith("1.0."), reason="needs a later Hydra")


@pytest.mark.skipif(not OLD.exists(), reason="`make venv` puts Hydra 1.0 there")
def test_configs_numbers_and_checkpoints_are_those_of_hydra_1_0(data, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir(), new.mkdir()
    assert_success(outcomes := launch(configs.observe, data, new))
    path = os.pathsep.join([str(OLD), str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = f"python -m tests.support.configs {data} {old} {new / CHECKPOINT}"
    execute(command, env={"PYTHONPATH": path})
    ours, theirs = outcomes[0].value, pickle.loads((old / "found.pickle").read_bytes())
    assert "hydra.cc" not in outcomes[0].output
    assert ours["rules"] == theirs["rules"]
    assert ours["configs"] == theirs["configs"]
    assert ours["configs"]["job"]["dataset"]["batch_size"] == "2"
    assert_same_weights(ours["weights"], theirs["weights"], tolerance=0)
    assert configs.opened(old / CHECKPOINT) == theirs["opened"]
    assert theirs["opened"][1] == [5, 6, 2]


def test_other_configs_keep_their_own_rules():
    cfg = pickle.loads(pickle.dumps(OmegaConf.create({"none": None, "size": 1})))
    assert getattr(cfg, "absent", 5) == 5 and cfg.get("none", 5) is None
    assert OmegaConf.merge(cfg, {"size": "???"}).size == 1


def convert_inside_a_program():
    forget_fairseq()
    import hydra
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    hydra.version.setbase("1.3")
    args = options.parse_args_and_arch(options.get_training_parser(), ["data", "--arch", "lstm"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cfg = convert_namespace_to_omegaconf(args)
    return cfg.dataset.get("batch_size", 5), str(hydra.version.getbase())


@pytest.mark.parametrize(
    ("off", "expected"),
    [("", (5, "1.3")), ("hydra-composition", None), ("hydra-omegaconf", (None, "1.3"))],
)
def test_a_program_with_its_own_hydra_can_use_fairseq(off, expected):
    (outcome,) = launch(convert_inside_a_program, env={SWITCH: off})
    assert outcome.value == expected, outcome.output


def parse_as_python_3_14():
    from fairseq_ext.compat.hydra import REPAIRS

    (repair,) = (repair for repair in REPAIRS if repair.name == "hydra-help")
    module = sys.modules[repair.modules[0]]
    with patch.object(sys, "version_info", (3, 14)):
        repair.apply(module)
    return {type(action.help) for action in module.get_args_parser()._actions}


def test_every_help_is_text_as_python_3_14_demands():
    assert launch(parse_as_python_3_14)[0].value <= {str, type(None)}
