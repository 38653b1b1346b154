"""CTC over an encoder's frames, with the flags and the log of fairseq's `ctc`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from fairseq.criterions.ctc import CtcCriterion, CtcCriterionConfig
from fairseq.data.data_utils import post_process
from torch import Tensor

from ...functional import CtcOutput, linear_ctc_loss
from ...metrics import ErrorRate, Mean
from .. import CtcHead, Model, Sample, Task
from .._flags import number, within
from ..terms import CTC_TERMS, CrCtcConfig, CtcTerms, InterCtcConfig, Passes, Values, Views
from .clips import TOO_SHORT, Clips, refuse_unpadded_audio
from .frame_divergences import frame_divergences
from .likelihood import Likelihood, LikelihoodConfig, loss_terms, with_terms
from .tokens import NLL


@dataclass
class CtcConfig(InterCtcConfig, CrCtcConfig, LikelihoodConfig, CtcCriterionConfig):
    loss_terms: Any = loss_terms(None, CTC_TERMS)
    # A KL is summed over frames, of which there are several to a label; see docs/benchmarks.md.
    rdrop_alpha: Any = number(0.1, "weight of the KL term; 0 skips the second pass", within())
    distill_alpha: Any = number(0.1, "the KL term's share of the loss", within(0, 1))


class Ctc(Likelihood):
    statistics = with_terms(
        Mean("loss", bits=True),
        Mean("ntokens", per=None),
        Mean("nsentences", per=None),
        NLL,
        *(ErrorRate(name, optional=True) for name in ("uer", "wer", "raw_wer")),
        TOO_SHORT,
        terms=CTC_TERMS,
    )
    known_terms, no_terms = CTC_TERMS, CtcTerms()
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
        if {"rdrop", "cr_ctc"} <= self.terms.keys():
            raise ValueError("rdrop and cr_ctc each weigh two scored views their way; choose one")
        if "r3f" in self.terms and cfg.r3f_include_padding:
            raise ValueError("--r3f-include-padding is for text; leave it out with fused_ctc")
        stock = CtcCriterion(cfg, task)
        self.blank_idx, self.w2l_decoder = stock.blank_idx, stock.w2l_decoder
        self._clips, self._dictionary = Clips(task), cast(Any, task.target_dictionary)

    def run(self, model: Model, sample: Sample, passes: Passes) -> Views:
        if "target" not in sample:
            raise ValueError(
                "fused_ctc needs one transcript per clip; give +task.single_target=true (with no + "
                "if the config has that key), or --single-target"
            )
        self._clips.refuse_cropped()
        heads = self.ctc_heads(
            model,
            sample,
            views=passes.views,
            noise=passes.noise,
            same_masks=passes.same_masks,
            mask_factor=passes.mask_factor,
            layers=passes.layers,
            read=passes.read,
        )
        per_sentence = self._sizes(sample)["sample_size"] / max(1, len(sample["target"]))
        return Views(heads, heads[0].output, heads[0].reading, per_sentence)

    def run_teacher(self, teacher: Model, sample: Sample) -> CtcHead:
        return self.ctc_heads(teacher, sample)[0]

    def score(
        self,
        model: Model,
        sample: Sample,
        views: Views,
        teachers: Sequence[CtcHead],
        terms: Any,
        reduction: str,
    ) -> Values:
        scored, values = views.scores[: terms.scored_views], self._sizes(sample)
        result = self._align(scored, sample["target"], terms, views.weights)
        nll = result.nll.view(len(scored), -1, len(sample["target"]))
        values.update(loss=result.loss, layer_nll=nll[:, 1:].mean(1).sum())
        if len(views.scores) > 1 or teachers:
            added = frame_divergences(views, teachers, terms, self.cfg.loss_backend)
            values.update(added, loss=values["loss"] + added["loss"])
        if self.terms or values["sample_size"] != values["ntokens"]:
            values["nll_loss"] = nll[:, 0].sum() / len(scored)
        infinite = "is infinite, without --zero-infinity or a weight of 0"
        fate = "adds nothing" if self.cfg.zero_infinity else infinite
        short = result.too_short[: len(sample["target"])]
        values.update(self._clips.count_short(short, sample, model.training, f"its loss {fate}"))
        return values if model.training else {**values, **self._transcripts(scored[0], sample)}

    def _align(
        self, scored: Sequence[CtcHead], target: Tensor, terms: CtcTerms, weights: Tensor | None
    ) -> CtcOutput:
        """Every view's last layer and lower ones as one batch, since each call waits for a GPU."""
        first, (labels, sizes) = scored[0], self._labels(target)
        parts = [features for head in scored for features in (head.features, *head.layers)]
        lower = [terms.layer_weight / len(first.layers) for _ in first.layers]
        shares = torch.tensor([1 - terms.layer_weight, *lower] * len(scored), device="cpu")
        shares *= terms.view_share * (1 - terms.teacher_weight)
        shares = shares.repeat_interleave(len(target)).to(target.device, non_blocking=True)
        return linear_ctc_loss(
            torch.cat(parts) if len(parts) > 1 else parts[0],
            first.weight,
            labels.repeat(len(parts), 1),
            first.lengths.repeat(len(parts)),
            sizes.repeat(len(parts)),
            bias=first.bias,
            blank=self.blank_idx,
            reduction="sum",
            zero_infinity=self.cfg.zero_infinity,
            utterance_weight=shares if weights is None else shares * weights.repeat(len(parts)),
        )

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
