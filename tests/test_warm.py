import sys

import pytest
from fairseq import options
from fairseq.dataclass import utils
from omegaconf import OmegaConf

from tests.support import warm
from tests.support.commands import TRAINING, TRANSFORMER, USER_DIR
from tests.support.processes import assert_success, launch


def convert_both_ways(parser, flags):
    sys.argv = ["fairseq", *flags.split()]
    args = options.parse_args_and_arch(getattr(options, parser)(), flags.split())
    quickly = utils.convert_namespace_to_omegaconf(args)
    for patch in warm.PATCHES:
        patch.stop()
    slowly = utils.convert_namespace_to_omegaconf(args)
    assert OmegaConf.to_container(quickly) == OmegaConf.to_container(slowly)


@pytest.mark.parametrize(
    ("parser", "flags"),
    [
        ("get_training_parser", f"data {TRAINING} {TRANSFORMER} --sentence-avg --fp16"),
        (
            "get_training_parser",
            f"data --user-dir {USER_DIR} --task language_modeling --arch transformer_lm --seed 3 "
            "--criterion fused_rdrop --rdrop-alpha 2 --optimizer adam --lr-scheduler inverse_sqrt",
        ),
        ("get_generation_parser", "data --path a.pt --beam 2 --scoring sacrebleu"),
    ],
    ids=["translation", "ours", "generation"],
)
def test_the_tests_quick_start_gives_hydras_own_config(parser, flags):
    assert_success(launch(convert_both_ways, parser, flags))
