"""Real `fairseq-train --fp16` runs on made-up data, each beside stock."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.gpu_check import bundle, corpora
from benchmarks.gpu_check.report import Report
from benchmarks.report import OURS, table
from examples.commands import USER_DIR, arguments, read_records

# Dropout and half precision make two runs part by a few thousandths.
TOLERANCE = 0.02
_COMMON = (
    "--fp16 --fp16-init-scale 1 --optimizer adam --lr 1e-4 --clip-norm 1 --log-format json "
    "--valid-subset train --disable-validation --no-epoch-checkpoints --no-save-optimizer-state "
    "--num-workers 0 --data-buffer-size 0 --distributed-world-size 1"
)


class Scale(NamedTuple):
    updates: int
    words: int
    sentences: int
    clips: int
    seconds: int
    text_model: str = ""
    speech_model: str = ""
    device: str = ""


_TINY = "--{0}-layers 1 --{0}-embed-dim 16 --{0}-ffn-embed-dim 16 --{0}-attention-heads 2"
FULL = Scale(updates=40, words=32764, sentences=128, clips=8, seconds=10)
REHEARSAL = Scale(
    updates=4,
    words=1020,
    sentences=8,
    clips=2,
    seconds=1,
    text_model=f"{_TINY.format('encoder')} {_TINY.format('decoder')}",
    speech_model=f"{_TINY.format('encoder')} --conv-feature-layers [(8,10,5)]+[(8,4,4)]*3 "
    "--conv-pos 4 --conv-pos-groups 2 --final-dim 8",
    device="--cpu",
)


class Job(NamedTuple):
    flags: str
    stock: str
    """The criterion. Ours has `fused_` before its name."""
    key: str = "loss"
    variants: Mapping[str, str] = {OURS: ""}
    saves: bool = False


class Run(NamedTuple):
    loss: float
    per_second: float
    megabytes: float


def _jobs(scale: Scale) -> dict[str, Job]:
    text = (
        f"-s src -t tgt --dataset-impl raw --batch-size {scale.sentences} {scale.text_model} "
        "--share-all-embeddings --label-smoothing 0.1"
    )
    speech = f"--task hubert_pretraining --batch-size {scale.clips} --max-sample-size 250000"
    return {
        "text": Job(
            f"--arch transformer {text}",
            "label_smoothed_cross_entropy",
            "nll_loss",
            {OURS: "", f"{OURS}, R3F and R-Drop": "--loss-terms r3f,rdrop"},
        ),
        "CMLM": Job(
            f"--task translation_lev --noise random_mask --arch cmlm_transformer {text}", "nat_loss"
        ),
        "HuBERT": Job(
            f"{speech} --labels \"['km']\" --label-rate 50 --arch hubert {scale.speech_model} "
            "--mask-prob 0.8 --loss-weights [10]",
            "hubert",
            saves=True,
        ),
        "CTC": Job(
            f"{speech} --labels \"['wrd']\" --fine-tuning --single-target --pad-audio "
            "--arch hubert_ctc --w2v-path HuBERT/checkpoint_last.pt",
            "ctc",
        ),
    }


@contextmanager
def folder_with_fairseq(report: Report) -> Iterator[Path | None]:
    """For `run_module`. It holds the bundle's wheels, if there are any."""
    with TemporaryDirectory() as scratch:
        if bundle.unpack(Path(scratch, "wheels")) or importlib.util.find_spec("fairseq"):
            yield Path(scratch)
            return
    report.write(
        f"No updates or training runs: fairseq is not installed, and {bundle.FOLDER} has no "
        "wheels. `make offline-bundle` gathers them, on a machine with a network."
    )
    yield None


def run_module(name: str, words: Sequence[str], data: Path, log: Path) -> str:
    command = [sys.executable, "-m", f"benchmarks.gpu_check.{name}", *words]
    path = [str(data / "wheels"), str(bundle.ROOT), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    with log.open("w") as file:
        done = subprocess.run(command, cwd=data, env=environment, stdout=file, stderr=file)
    output = log.read_text(encoding="utf-8", errors="replace")
    if done.returncode:
        raise RuntimeError(f"see {log}: {output.strip().splitlines()[-1:]}")
    return output


def _train(data: Path, log: Path, key: str, *flags: object) -> Run:
    output = run_module("train", arguments(data, *flags), data, log)
    records = read_records(output, "train_inner")
    peak = int(re.findall(r"peak bytes: (\d+)", output)[-1])
    # The speed is the last stretch's, when everything is compiled.
    return Run(fmean(record[key] for record in records), records[-1]["wps"], peak / 2**20)


def _compare(report: Report, data: Path, scale: Scale, name: str, job: Job) -> None:
    report.write(f"### `fairseq-train --fp16`: {name}")
    length = f"--max-update {scale.updates} --log-interval {scale.updates // 2} {scale.device}"
    stock_flags = f"--criterion {job.stock} " + (f"--save-dir {name}" if job.saves else "--no-save")
    fused = f"--user-dir {shlex.quote(str(USER_DIR))} --no-save --criterion fused_{job.stock}"
    fused += " --optimizer fused_adam"
    contenders = {"stock": stock_flags, **{x: f"{fused} {own}" for x, own in job.variants.items()}}
    runs = {}
    for label, own in contenders.items():
        log = report.folder / (re.sub(r"\W+", "-", f"{name} {label}") + ".log")
        with report.attempt(f"{name}, {label}", seconds=90):
            runs[label] = _train(data, log, job.key, _COMMON, length, job.flags, own)
    if (stock := runs.get("stock")) is None:
        return
    rows = []
    for label, run in runs.items():
        right = abs(run.loss - stock.loss) <= TOLERANCE * stock.loss
        verdict = "" if run is stock else f" {report.verdict(f'{name}, {label}', right)}"
        speed = [f"{run.per_second:,.0f}", f"{run.per_second / stock.per_second:.2f}"]
        rows.append([label, f"{run.loss:.3f}{verdict}", *speed, f"{run.megabytes:,.0f}"])
    header = ["Criterion", f"Mean `{job.key}`", "Words per second", "× stock", "Peak MB"]
    report.write(table(header, rows))


def beside_stock(report: Report, data: Path, scale: Scale) -> None:
    corpora.write_text(data, scale.words, scale.updates * scale.sentences, length=31)
    corpora.write_speech(data, min(scale.words, 10000), scale.updates * scale.clips, scale.seconds)
    for name, job in _jobs(scale).items():
        _compare(report, data, scale, name, job)
