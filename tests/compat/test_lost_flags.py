"""A checkpoint outlives the flags of a term that it did not use."""

from fairseq_ext.compat import SWITCH
from tests.support.commands import run, train

TERM = """
from dataclasses import dataclass
from fairseq_ext.criterions import register_term

@dataclass
class Config:
    {flag}: float = 2.0

@register_term("unused", dataclass=Config)
def unused(rows, cfg):
    return rows.logits.sum(-1)
"""


def test_a_flag_that_was_renamed_or_is_not_registered(data, tmp_path):
    def package(flag):
        (tmp_path / flag).mkdir()
        (tmp_path / flag / "__init__.py").write_text(TERM.format(flag=flag))
        return tmp_path / flag

    flags = "--criterion fused_cross_entropy --max-update 1"
    trained = train(data, tmp_path, flags, user_dir=package("old_name"))
    flags = f"{data} --path {tmp_path}/checkpoint_last.pt --task translation --cpu --batch-size 8"
    flags += " --num-workers 0 --log-format json"
    for more in (f"--user-dir {package('new_name')}", ""):
        validated = run("validate", f"{flags} {more}")
        assert validated.column("loss", "valid")[-1] == trained.column("loss", "valid")[-1]
        assert validated.log.count("left out: old_name=2.0") == 1
    assert (
        "'old_name' not in" in run("validate", flags, env={SWITCH: "lost-flags"}, check=False).log
    )
