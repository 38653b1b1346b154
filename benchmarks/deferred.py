"""fairseq's own criterions, unedited, on plain logits and on deferred ones."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders import SMOOTHING, Problem, as_fused, step_of
from benchmarks.harness import Step, compare_both_ways
from benchmarks.report import OURS, ratio_table
from benchmarks.training import WORK
from benchmarks.updates import Updates
from examples.translation import pipeline
from examples.translation.corpus import read_corpus


def _smoothed(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from fairseq import utils
    from fairseq.criterions import label_smoothed_cross_entropy as stock

    from fairseq_ext.criterions._stock_loss import three_products

    log_probs = utils.log_softmax(F.linear(hidden, weight), dim=-1)
    # It leaves plain logits to stock's function.
    with three_products():
        return stock.label_smoothed_nll_loss(log_probs, target, SMOOTHING, ignore_index=1)[0]


def _half_masked(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from fairseq.criterions.nat_loss import LabelSmoothedDualImitationCriterion as NatLoss

    masked = torch.arange(len(target)) % 2 == 0
    return NatLoss._compute_loss(None, F.linear(hidden, weight), target, masked, SMOOTHING)["loss"]


def _heads(loss: Any) -> dict[str, Step]:
    inputs = Problem().inputs()
    return {OURS: step_of(as_fused(loss), inputs), "stock fairseq": step_of(loss, inputs)}


def heads() -> str:
    losses = {"Label smoothing": _smoothed, "`nat_loss`": _half_masked}
    return "\n\n".join(
        ratio_table(compare_both_ways(partial(_heads, loss))).replace("Contender", title)
        for title, loss in losses.items()
    )


def _five_updates(data: Path) -> dict[str, Step]:
    def five(updates: Updates) -> None:
        torch.manual_seed(len(updates.tokens))
        for _ in range(5):
            updates()

    common = (
        f"{pipeline.transformer()} --max-tokens 2048 --label-smoothing 0.1 --cpu "
        "--task translation_lev --noise random_mask --arch cmlm_transformer"
    )
    names = {OURS: "fused_nat_loss", "stock fairseq": "nat_loss"}
    return {x: partial(five, Updates(data, common, "--criterion", names[x])) for x in names}


def whole_updates(multi30k: Path) -> str:
    corpus = read_corpus(multi30k, "de", "en")
    data = pipeline.preprocess(corpus, WORK / "joined", "--joined-dictionary --nwordssrc 10240")
    results = compare_both_ways(partial(_five_updates, data))
    return ratio_table(results).replace("Contender", "CMLM")
