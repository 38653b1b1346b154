"""Private. From a CTC checkpoint and audio files to transcripts, by greedy decoding."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fairseq.data.data_utils import post_process
from torch import Tensor, nn
from tqdm import tqdm

from .adapters.batches import BatchLayout
from .adapters.heads import CtcReader
from .adapters.model import Trained
from .files import InputError
from .files.atomic import atomic_file
from .files.audio import Clip, list_clips, read_clip
from .files.predictions import tsv_line
from .files.text import TextFile
from .metrics import edit_counts, require_editdistance

logger = logging.getLogger(__name__)

_MOST_FAULTS = 10


class Summary(NamedTuple):
    clips: int
    references: Path | None
    errors: int = 0
    words: int = 0


def _fewest_samples(model: nn.Module) -> int:
    """What the convolutions at the front need for one frame."""
    front = (x for name, x in model.named_modules() if "feature_extractor" in name)
    samples = 1
    for conv in reversed([layer for layer in front if isinstance(layer, nn.Conv1d)]):
        samples = (samples - 1) * conv.stride[0] + conv.kernel_size[0]
    return samples


class Recogniser:
    """A checkpoint's model, with the audio settings and the spelling that it was trained with."""

    def __init__(self, checkpoint: Path, data: Path | None, cpu: bool) -> None:
        trained = Trained(checkpoint, data)
        task, self._model = trained.task, trained.model
        if not (hasattr(task, "blank_symbol") and getattr(task.cfg, "fine_tuning", True)):
            raise InputError(
                f"{checkpoint} is a {type(self._model).__name__}, which was not trained with CTC "
                "on audio; give a wav2vec_ctc or hubert_ctc checkpoint"
            )
        if hasattr(self._model, "decoder"):
            raise InputError(f"{checkpoint} has a decoder; use fairseq-generate")
        self.dictionary = task.target_dictionary
        self.rate, self._normalize = task.cfg.sample_rate, task.cfg.normalize
        self.labels = task.cfg.labels if isinstance(task.cfg.labels, str) else task.cfg.labels[0]
        self._blank = self.dictionary.index(task.blank_symbol)
        self._joining = getattr(trained.cfg.criterion, "post_process", None) or "letter"
        self._read, self._fewest = CtcReader(task, BatchLayout()), _fewest_samples(self._model)
        self._device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
        self._model.to(self._device)

    def spell(self, units: Any) -> str:
        return post_process(self.dictionary.string(units), self._joining)

    @torch.no_grad()
    def __call__(self, samples: Tensor) -> str:
        """One clip at a time, since padding would change what a group norm makes of it."""
        if len(samples) < self._fewest:
            return ""
        source = (F.layer_norm(samples, samples.shape) if self._normalize else samples)[None]
        source = source.to(self._device)
        net_input = {"source": source, "padding_mask": torch.zeros_like(source, dtype=torch.bool)}
        (head,) = self._read(self._model, {"net_input": net_input, "target": None})
        if not head.features.isfinite().any():
            raise InputError("the model's scores are NaN; give a checkpoint that has not diverged")
        return self.spell(head.greedy(self._blank)[0])


def _references(file: TextFile, clips: int, recogniser: Recogniser) -> list[list[str]]:
    """Plain words, or the units of fairseq's label files."""
    lines, dictionary = [line.split() for line in file], recogniser.dictionary
    while len(lines) > clips and not lines[-1]:
        lines.pop()
    if len(lines) != clips:
        raise InputError(
            f"{file.path} has {len(lines)} lines for {clips} clips; give one reference for each "
            "clip, in their order"
        )
    words = {word for line in lines for word in line}
    if not words:
        raise InputError(f"{file.path} has no words; give each clip's transcript on its line")
    if file.path.suffix == f".{recogniser.labels}" or all(word in dictionary for word in words):
        return [recogniser.spell(map(dictionary.index, line)).split() for line in lines]
    known = set("".join(dictionary.symbols[dictionary.nspecial :]))
    if unknown := sorted(set("".join(words)) - known):
        logger.warning(
            f"{file.path} has characters that the model cannot write, so their words count as "
            f"errors: {' '.join(unknown[:20])}. Match its case and its punctuation"
        )
    return lines


def _check_all(clips: list[Clip], rate: int, max_seconds: float) -> None:
    """By reading them whole, since a file may be cut short anywhere."""
    faults: list[str] = []
    for clip in tqdm(clips, "Checking", unit="clip", disable=None, delay=2, leave=False):
        try:
            read_clip(clip.path, rate, max_seconds)
        except InputError as fault:
            faults.append(str(fault))
        if len(faults) == _MOST_FAULTS:
            faults.append("There may be more.")
            break
    if faults:
        raise InputError("\n".join(dict.fromkeys(faults)))


def transcribe(
    checkpoint: Path,
    source: Path,
    output: Path,
    *,
    references: Path | None,
    data: Path | None,
    encoding: str | None,
    max_seconds: float,
    cpu: bool,
) -> Summary:
    """With no `references`, a manifest's label file is used if it has one."""
    if not max_seconds > 0:
        raise InputError(f"--max-seconds must be greater than 0, got {max_seconds}")
    clips, recogniser = list_clips(source, encoding), Recogniser(checkpoint, data, cpu)
    if references is None and source.is_file():
        beside = source.with_suffix(f".{recogniser.labels}")
        references = beside if beside.is_file() else None
    inputs = (checkpoint, source, references, *(clip.path for clip in clips))
    if output.exists() and any(x and x.exists() and output.samefile(x) for x in inputs):
        raise InputError(f"--output would overwrite the input {output}; choose another file")
    if references:
        require_editdistance("a WER", InputError)
    wanted = references and _references(TextFile(references, encoding), len(clips), recogniser)
    written = []
    with atomic_file(output) as draft:
        _check_all(clips, recogniser.rate, max_seconds)
        # A file's name need not be text in any encoding.
        with draft.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as file:
            print("path\ttext", file=file)
            for clip in tqdm(clips, "Transcribing", unit="clip", mininterval=1):
                text = recogniser(
                    torch.from_numpy(read_clip(clip.path, recogniser.rate, max_seconds))
                )
                print(tsv_line({"path": clip.name, "text": text}), file=file)
                written += [text.split()] if wanted else []
    return Summary(len(clips), references, *(edit_counts(written, wanted) if wanted else ()))
