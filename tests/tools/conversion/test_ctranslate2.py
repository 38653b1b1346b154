"""A checkpoint that our criterions trained, through CTranslate2's own converter."""

import re
import shlex
import string
import sys

import pytest

from fairseq_ext.tools.conversion.average import average
from tests.support.commands import run, train
from tests.support.processes import assert_success, launch
from tests.test_docs import blocks

pytest.importorskip("ctranslate2")


def convert_and_translate(words, sources):
    import ctranslate2
    from ctranslate2.converters import fairseq

    sys.argv = words
    fairseq.main()
    translator = ctranslate2.Translator(words[words.index("--output_dir") + 1], intra_threads=1)
    return [" ".join(x.hypotheses[0]) for x in translator.translate_batch(sources, beam_size=1)]


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.sampled("True")
def test_it_translates_as_fairseq_does(data, tmp_path, averaged):
    flags = "--criterion label_smoothed_cross_entropy_r3f --r3f-lambda 0.01 --optimizer adam "
    flags += "--lr 0.02 --batch-size 40 --max-update 40 --disable-validation --save-interval 40"
    train(data, tmp_path, flags)
    checkpoint = tmp_path / "checkpoint_last.pt"
    if averaged:
        average([checkpoint], checkpoint := tmp_path / "mean.pt")
    log = run("generate", f"{data} --path {checkpoint} --cpu --beam 1 --gen-subset valid").log
    found = dict(re.findall(r"(?m)^H-(\d+)\t.*\t(.*)$", log))
    expected = [found[str(row)] for row in range(14)]

    (command,) = [text for text in blocks("docs/checkpoints.md", "shell") if "ct2" in text]
    command = string.Template(command.replace("\\\n", " "))
    words = shlex.split(command.substitute(CHECKPOINT=checkpoint, DATA=data))
    sources = [line.split() for line in (data.parent / "valid.src").read_text().splitlines()]
    assert_success(outcomes := launch(convert_and_translate, words, sources))
    assert outcomes[0].value == expected and len(set(expected)) > 5
