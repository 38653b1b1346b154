"""`python -m tests.released.make COMMIT` keeps, beside this file, what that release wrote."""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.commands import ROOT, TRAINING
from tests.support.tables import labelled_rows, write_csv

_SIZES = "--{0}-layers 1 --{0}-embed-dim 4 --{0}-ffn-embed-dim 4 --{0}-attention-heads 1"
_COMMON = f"{TRAINING} {_SIZES.format('encoder')} --running-statistics --eps 0.05 --dropout 0.1"
# The noise of one release is not that of another, so it must play no part.
RUNS = {
    "translator": (
        f"pairs {_COMMON} --arch transformer {_SIZES.format('decoder')} --r3f-lambda 0 "
        "--criterion label_smoothed_cross_entropy_r3f --disable-validation"
    ),
    "classifier": (
        f"labelled {_COMMON} --task sentence_prediction --criterion sentence_prediction_r3f "
        "--arch roberta --num-classes 3 --init-token 0 --separator-token 2 --max-positions 24 "
        "--shorten-method truncate --r3f-lambda 0"
    ),
}
_TRANSLATOR = (
    f"pairs {TRAINING} {_SIZES.format('encoder')} {_SIZES.format('decoder')} --arch transformer "
    "--dropout 0.1 --running-statistics --disable-validation"
)
# From fceed8e on, which has the noise and the dropout of today. The teacher is the run above.
PRESETS = {
    "r3f": f"{_TRANSLATOR} --criterion label_smoothed_cross_entropy_r3f --eps 0.05 --r3f-lambda 1",
    "rdrop": f"{_TRANSLATOR} --criterion fused_rdrop --rdrop-alpha 1",
    "distillation": (
        f"{_TRANSLATOR} --criterion fused_distillation --distill-temperature 2 "
        "--teacher-path translator-6/checkpoint_last.pt"
    ),
    "drop-worst": (
        f"{_TRANSLATOR} --criterion fused_label_smoothed_cross_entropy --drop-worst-ratio 0.2"
    ),
    "noised-classifier": RUNS["classifier"].removesuffix(" --r3f-lambda 0"),
}
# From 07922ee on, whose repair of --amp left no mark in the checkpoint of a stock criterion.
AMP = (
    f"pairs {TRAINING} {_SIZES.format('encoder')} {_SIZES.format('decoder')} --arch transformer "
    "--disable-validation --amp --optimizer adam --lr 1e-3"
)
_TRAIN_UNDER_AMP = (
    "import faults, fairseq_cli.train; faults.amp_on_cpu(); fairseq_cli.train.cli_main()"
)
SAVED_AT, UNBROKEN_UNTIL = 3, 6


def write_inputs(folder):
    generator = random.Random(0)
    lines = [" ".join(generator.choices("abcdef", k=generator.randint(2, 5))) for _ in range(32)]
    (folder / "text.src").write_text("".join(f"{line}\n" for line in lines))
    (folder / "text.tgt").write_text("".join(f"{line[::-1]}\n" for line in lines))
    write_csv(folder / "table.csv", labelled_rows(40, seed=0))


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

        def shell(command):
            environment = {**os.environ, "PYTHONPATH": scratch, "PATH": path}
            subprocess.run(command, shell=True, check=True, cwd=folder, env=environment)

        shell(f"git -C {ROOT} archive {commit} fairseq_ext | tar x")
        write_inputs(folder)
        shell("fairseq-preprocess -s src -t tgt --trainpref text --validpref text --destdir pairs")
        shell("fairseq-ext prepare --train table.csv --valid table.csv --output labelled")
        for name, flags in {**RUNS, **PRESETS}.items():
            for updates in (SAVED_AT, UNBROKEN_UNTIL):
                shell(
                    f"fairseq-train {flags} --user-dir fairseq_ext --max-update {updates} "
                    f"--save-dir {name}-{updates} && rm -f {name}-{updates}/checkpoint_best.pt"
                )
        shell(f"cp {ROOT}/tests/support/faults.py .")
        for updates in (SAVED_AT, UNBROKEN_UNTIL):
            shell(
                f"python -Bc '{_TRAIN_UNDER_AMP}' {AMP} --max-update {updates} "
                f"--save-dir amp-{updates} && rm -f amp-{updates}/checkpoint_best.pt"
            )
        shell(
            f"fairseq-ext predict classifier-{SAVED_AT}/checkpoint_last.pt --input table.csv "
            "--output predicted.jsonl --output-logits"
        )
        shell("rm -r fairseq_ext faults.py text.* pairs/*.log")
        shell(f"tar cJf {Path(__file__).with_name(commit)}.tar.xz --numeric-owner *")


if __name__ == "__main__":
    main(sys.argv[1])
