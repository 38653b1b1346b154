"""Tasks and models that a loss over a vocabulary cannot serve, and what to use instead."""

from __future__ import annotations

import re
from typing import Any

from .wrappers import uncompiled

# Its example data2vec is imported as a --user-dir, under any name.
_FAIRSEQS = re.compile(r"fairseq\.|.*\.data2vec_(audio|text)$")
# By the name of the class or of a base class, since some are in fairseq's examples.
_BETTER = {
    "SentencePredictionTask": ("trains a classifier", "sentence_prediction_r3f"),
    "SentenceRankingTask": ("ranks sentences", "sentence_ranking"),
    "LegacyMaskedLMTask": ("has the older masked-LM batches", "legacy_masked_lm_loss"),
    "CrossLingualLMTask": ("has the older masked-LM batches", "legacy_masked_lm_loss"),
    "TextToSpeechTask": ("predicts audio", "tacotron2 or fastspeech2"),
    "FairseqNATModel": ("is non-autoregressive", "nat_loss"),
    "Wav2VecCtc": ("is a CTC model", "fused_ctc"),
    "HubertCtc": ("is a CTC model", "fused_ctc"),
    "Wav2VecModel": ("is trained contrastively", "wav2vec"),
    "Wav2Vec2Model": ("is trained contrastively", "fused_wav2vec"),
    "HubertModel": ("predicts clusters of frames", "fused_hubert"),
    "Data2VecAudioModel": ("computes its own loss", "weighted_model_loss"),
    "Data2VecTextModel": ("computes its own loss", "weighted_model_loss"),
}


def class_names_of(thing: Any) -> list[str]:
    """Of its class and that one's bases. Only fairseq's are bare, so no namesake passes for one."""
    return [
        cls.__name__ if _FAIRSEQS.match(cls.__module__) else f"{cls.__module__}.{cls.__name__}"
        for cls in (thing if isinstance(thing, type) else type(uncompiled(thing))).__mro__
    ]


def _unsuited(name: str, reason: str, criterion: str) -> ValueError:
    return ValueError(
        f"this criterion scores one token of a vocabulary per target position, but {name} "
        f"{reason}; use --criterion {criterion}"
    )


def refuse_if_unsuited(task_or_model: Any) -> None:
    names = class_names_of(task_or_model)
    for name in names:
        if name in _BETTER:
            raise _unsuited(names[0], *_BETTER[name])


def check_vocabulary(task: Any) -> None:
    """Raise unless the task has one token per target position, naming the criterion to use."""
    refuse_if_unsuited(task)
    if not hasattr(task, "target_dictionary"):
        better = "fused_hubert for HuBERT, or weighted_model_loss for a model with its own loss"
        raise _unsuited(class_names_of(task)[0], "has no target dictionary", better)


def mismatch(model: Any, positions: tuple[int, ...], target: tuple[int, ...]) -> ValueError:
    return _unsuited(
        class_names_of(model)[0],
        f"scores positions of shape {positions} for a target of shape {target}",
        "fused_ctc for CTC, sentence_prediction_r3f for a classifier, or weighted_model_loss for a "
        "model that computes its own loss",
    )
