"""Repairs to fairseq's tasks and to how they read and score data."""

from __future__ import annotations

import argparse
import sys
from collections import UserList
from functools import cached_property, wraps
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from .imports import Overlay, source_has

BLEU_MODULES = ("fairseq.tasks.audio_finetuning", "fairseq.tasks.translation")


def keep_mbart_args(module: ModuleType) -> bool:
    """The task reads `self.args`, which its base class has renamed to `self.cfg`."""
    task = module.TranslationFromPretrainedBARTTask
    if source_has(task, "self.args ="):
        return False
    init = task.__init__

    @wraps(init)
    def init_with_args(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        vars(self).setdefault("args", args)
        init(self, args, *rest, **options)

    task.__init__ = init_with_args
    return True


def share_position_flags(module: ModuleType) -> bool:
    """The task adds --max-source-positions and --max-target-positions after the model has."""
    if "add_args" not in vars(module.DenoisingTask):
        return False
    add_args = module.DenoisingTask.add_args

    def add_new_args(parser: Any) -> None:
        def add_argument(name: str, *aliases: str, **options: Any) -> None:
            try:
                parser.add_argument(name, *aliases, **options)
            except argparse.ArgumentError:
                parser.set_defaults(**{name[2:].replace("-", "_"): options.get("default")})

        add_args(Overlay(parser, add_argument=add_argument))

    module.DenoisingTask.add_args = staticmethod(add_new_args)
    return True


def read_audio_without_sox(module: ModuleType) -> bool:
    """torchaudio 2.9 dropped sox, which fairseq imports even when there is nothing to convert."""
    convert = module.convert_waveform

    @wraps(convert)
    def convert_waveform(
        waveform: Any,
        sample_rate: int,
        normalize_volume: bool = False,
        to_mono: bool = False,
        to_sample_rate: int | None = None,
    ) -> tuple[Any, int]:
        resample = to_sample_rate not in (None, sample_rate)
        if not (resample or normalize_volume or (to_mono and len(waveform) > 1)):
            return waveform, sample_rate
        package = find_spec("torchaudio")
        if package and not Path(str(package.origin)).with_name("sox_effects").exists():
            raise ImportError(
                f"this audio has {len(waveform)} channels at {sample_rate} Hz and must be mixed, "
                "resampled or normalised, which fairseq does with torchaudio's sox. That is gone "
                "since torchaudio 2.9; convert the files beforehand, with sox or ffmpeg"
            )
        return convert(waveform, sample_rate, normalize_volume, to_mono, to_sample_rate)

    vars(module)["convert_waveform"] = convert_waveform
    return True


def score_validation_bleu(module: ModuleType) -> bool:
    """--eval-bleu calls `sacrebleu.compute_bleu`, which version 2 moved into a class.

    That also refuses the lengths as several ranks hand them on, which is as floats.
    """
    if not source_has(module, "sys_len=meters["):
        return False
    import sacrebleu

    if hasattr(sacrebleu, "compute_bleu"):
        return False
    metrics, rounds = module.metrics, source_has(module, "round(bleu.score, 2)")

    def bleu(meters: Any) -> float:
        counts, totals = (
            # `translation` logs one array, and `audio_finetuning` four numbers.
            [int(x) for x in meters[name].sum]
            if name in meters
            else [meters[f"{name}_{order}"].sum for order in range(4)]
            for name in ("_bleu_counts", "_bleu_totals")
        )
        ours, theirs = (int(meters[f"_bleu_{side}_len"].sum) for side in ("sys", "ref"))
        score = sacrebleu.BLEU.compute_bleu(counts, totals, ours, theirs, "exp").score
        return round(score, 2) if rounds else score

    def log_derived(key: str, function: Any, *args: Any, **options: Any) -> None:
        metrics.log_derived(key, bleu if key == "bleu" else function, *args, **options)

    vars(module)["metrics"] = Overlay(metrics, log_derived=log_derived)
    return True


class _Lines(UserList[str]):
    """A file that is also the sequence of its lines."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.readlines = file, file.readlines

    @cached_property
    def data(self) -> list[str]:  # type: ignore[override]
        return self._file.readlines()

    def __enter__(self) -> _Lines:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def score_lines(module: ModuleType) -> bool:
    """fairseq-score hands sacrebleu open files, where version 2 wants sequences."""

    class System(Overlay):
        stdin = property(lambda _: _Lines(sys.stdin))

    # Its own import of fairseq may be what brought us here, so its functions need not exist yet.
    vars(module).update(sys=System(sys), open=lambda *args: _Lines(open(*args)))  # noqa: SIM115
    return True


def accept_bare_indices(module: ModuleType) -> bool:
    """fairseq-score --sentence-bleu gives the scorer three indices, where it takes a config."""
    init = module.Scorer.__init__

    @wraps(init)
    def init_either_way(self: Any, *args: Any, **options: Any) -> None:
        if len(args) == 3:
            args = (module.BleuConfig(**dict(zip(("pad", "eos", "unk"), args, strict=True))),)
        init(self, *args, **options)

    if "cfg" in init.__code__.co_varnames:
        module.Scorer.__init__ = init_either_way
    return module.Scorer.__init__ is init_either_way
