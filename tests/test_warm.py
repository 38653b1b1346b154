import pytest
from fairseq import options
from fairseq.dataclass import utils
from omegaconf import OmegaConf

from tests.support.commands import TRAINING, TRANSFORMER, USER_DIR
from tests.support.processes import assert_success, launch


def convert(parser, flags):
    args = options.parse_args_and_arch(getattr(options, parser)(), flags.split())
    return OmegaConf.to_container(utils.convert_namespace_to_omegaconf(args))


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
    assert_success(outcomes := launch(convert, parser, flags))
    assert outcomes[0].value == convert(parser, flags)
