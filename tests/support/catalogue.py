"""A tiny job for each of our criterions."""

from tests.support.commands import DECODER, ENCODER, ROOT, TRANSFORMER, USER_DIR, train
from tests.support.models import HUBERT, MASKED_LM, SPEECH, WAV2VEC, folder_for
from tests.support.tables import CLASSIFIER

SCRIPTED = ROOT / "tests/support/scripted"
# In stock's runs, the loader's thread crops the audio from the stream that the masks come from.
STEADY = "--data-buffer-size 0"
# The model's flags, and the criterion's own.
JOBS = {
    "contrastive": ("--arch dual_encoder --embed-dim 8 --dropout 0", "--contrastive-loss siglip"),
    "fused_cross_entropy": (TRANSFORMER, ""),
    "fused_ctc": (f"{{recogniser}} {STEADY}", ""),
    "fused_distillation": (TRANSFORMER, "--teacher-path {teacher}"),
    "fused_hubert": (f"{HUBERT} {STEADY}", "--loss-weights [10]"),
    "fused_label_smoothed_cross_entropy": (TRANSFORMER, "--drop-worst-ratio 0.3"),
    "fused_label_smoothed_cross_entropy_with_alignment": (
        f"--arch transformer_align {ENCODER} {DECODER} --alignment-layer 0 --load-alignments",
        "",
    ),
    "fused_label_smoothed_cross_entropy_with_ctc": (SPEECH, ""),
    "fused_masked_lm": (MASKED_LM, ""),
    "fused_rdrop": (TRANSFORMER, ""),
    "fused_wav2vec": (
        f"{WAV2VEC} {STEADY} --quantize-targets",
        "--infonce --loss-weights [0.1,10]",
    ),
    "label_smoothed_cross_entropy_r3f": (f"{TRANSFORMER} --share-all-embeddings", "--eps 0.05"),
    "sentence_prediction_r3f": (f"{CLASSIFIER} --num-classes 3", "--eps 0.05"),
    "weighted_model_loss": ("--arch scripted", "--loss-ramps rare=4"),
}
PRETRAINING = ("fused_hubert", "fused_wav2vec")
_USER_DIRS = {"contrastive": ROOT / "examples/contrastive", "weighted_model_loss": SCRIPTED}


class Jobs:
    def __init__(self, data, tables, teacher, recogniser):
        self._data, self._tables, self._teacher = data, tables, teacher
        self._recogniser = recogniser

    def __call__(self, criterion, folder, flags, own_flags=True, **how):
        model, own = JOBS[criterion]
        if criterion == "fused_ctc":
            model = model.format(recogniser=self._recogniser("wav2vec", "big"))
        own = own.format(teacher=self._teacher) * own_flags
        data = self._tables / "data" if CLASSIFIER in model else folder_for(self._data, model)
        flags = f"--criterion {criterion} {own} --lr 0.005 {flags}"
        how = {"user_dir": _USER_DIRS.get(criterion, USER_DIR), **how}
        return train(data, folder, flags, model=model, **how)
