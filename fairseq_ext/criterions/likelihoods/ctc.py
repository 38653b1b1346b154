"""CTC over an encoder's frames, with the flags and the log of fairseq's `ctc`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from fairseq.criterions.ctc import CtcCriterion, CtcCriterionConfig
from fairseq.data.data_utils import post_process
from torch import Tensor

from ...adapters.heads import CtcHead, Plan, ctc_heads
from ...adapters.protocols import Model, Sample, Task
from ...metrics import ErrorRate, Mean
from .._base import Values
from .._batch import Batch, FusedLoss
from .._flags import number
from .._likelihood import Likelihood, LikelihoodConfig
from .alignments import align
from .clips import TOO_SHORT, Clips, refuse_unpadded_audio
from .tokens import NLL


@dataclass
class CtcConfig(LikelihoodConfig, CtcCriterionConfig):
    # A KL is summed over frames, of which there are several to a label; see docs/benchmarks.md.
    rdrop_alpha: Any = number(0.1, "weight of the KL term; 0 skips the second pass")
    distill_alpha: Any = number(0.1, "the divergence's share of the loss")


def _check_frames(batch: Batch) -> None:
    length = batch.heads[0].features.shape[1]
    for teacher in batch.teachers:
        if teacher.features.shape[1] != length:
            raise ValueError(
                f"the teacher makes {teacher.features.shape[1]} frames of a batch and the student "
                f"{length}; give a teacher with the student's conv_feature_layers"
            )


class Ctc(Likelihood):
    statistics = (
        Mean("loss", bits=True),
        Mean("ntokens", per=None),
        Mean("nsentences", per=None),
        NLL,
        *(ErrorRate(name, optional=True) for name in ("uer", "wer", "raw_wer")),
        TOO_SHORT,
    )
    predicts, ctc_weight = "frames", 1.0
    dynamic_graph = True  # LayerDrop, and the frozen first updates

    def __init__(self, cfg: CtcConfig, task: Task) -> None:
        if getattr(task, "target_dictionary", None) is None:
            raise ValueError(
                "fused_ctc needs transcripts; use the task audio_finetuning with labels, or "
                "hubert_pretraining with fine_tuning"
            )
        refuse_unpadded_audio(task)
        try:
            post_process("", cfg.post_process)
        except NotImplementedError:
            raise ValueError(
                f"--post-process {cfg.post_process} is unknown; try letter, sentencepiece or none"
            ) from None
        super().__init__(cfg, task)
        stock = CtcCriterion(cfg, task)
        self.blank_idx, self.w2l_decoder = stock.blank_idx, stock.w2l_decoder
        self._clips, self._dictionary = Clips(task), cast(Any, task.target_dictionary)

    def run(self, plan: Plan) -> Batch:
        if "target" not in plan.sample:
            raise ValueError(
                "fused_ctc needs one transcript per clip; give +task.single_target=true (with no + "
                "if the config has that key), or --single-target"
            )
        self._clips.refuse_cropped()
        heads = ctc_heads(self._runner, plan)
        size = self._sizes(plan.sample)["sample_size"] / max(1, len(plan.sample["target"]))
        return Batch(plan, heads, size, heads[: plan.scored_views])

    def run_teacher(self, teacher: Model, plan: Plan) -> CtcHead:
        return ctc_heads(self._runner, Plan(teacher, plan.sample, logits=plan.logits))[0]

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        plan, sample, training = batch.plan, batch.sample, batch.model.training
        ctc = align(
            batch,
            losses,
            self._labels(sample["target"]),
            weight=weight,
            factor=plan.view_share * plan.likelihood_share,
            backend=self.cfg.loss_backend,
            blank=self.blank_idx,
            zero_infinity=self.cfg.zero_infinity,
        )
        values = {**self._sizes(sample), "loss": ctc.loss, "totals": ctc.totals}
        if losses.keys() - ctc.totals.keys():
            _check_frames(batch)
            result, totals = batch.score(losses, backend=self.cfg.loss_backend)
            values.update(loss=ctc.loss + result.loss, totals=ctc.totals | totals)
        if self.terms or values["sample_size"] != values["ntokens"]:
            values["nll_loss"] = ctc.nll
        infinite = "is infinite, without --zero-infinity or a weight of 0"
        fate = "adds nothing" if self.cfg.zero_infinity else infinite
        values.update(self._clips.count_short(ctc.too_short, sample, training, f"its loss {fate}"))
        return values if training else {**values, **self._transcripts(batch.heads[0], sample)}

    def _labels(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """On the host, without padding and `</s>`, and how many each row has."""
        target, dictionary = self.on_host(target), self._dictionary
        unused = (target == dictionary.pad()) | (target == dictionary.eos())
        return target.gather(1, unused.byte().sort(stable=True).indices), (~unused).sum(1)

    def _sizes(self, sample: Sample) -> Values:
        known = "ntokens" in sample
        ntokens = sample["ntokens"] if known else int(self._labels(sample["target"])[1].sum())
        size = len(sample["target"]) if self.cfg.sentence_avg else ntokens
        return {"ntokens": ntokens, "sample_size": size}

    def _transcripts(self, head: CtcHead, sample: Sample) -> Values:
        labels, sizes = self._labels(sample.get("target_label", sample["target"]))
        wanted = [row[:size] for row, size in zip(labels.tolist(), sizes.tolist(), strict=True)]
        units, spell = head.greedy(self.blank_idx), self._dictionary.string
        raw, references = (
            [post_process(spell(row), self.cfg.post_process).split() for row in rows]
            for rows in (units, wanted)
        )
        words = list(raw)
        for row, scores in enumerate(head.scores() if self.w2l_decoder else ()):
            log_probs = scores.float().log_softmax(-1).cpu().contiguous()
            for best in self.w2l_decoder.decode(log_probs[None])[0][:1]:
                words[row] = best["words"]
        return {"uer": (units, wanted), "wer": (words, references), "raw_wer": (raw, references)}
