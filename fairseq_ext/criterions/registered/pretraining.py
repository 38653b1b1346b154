"""`fused_hubert` and `fused_wav2vec`: stock's losses of logits made without its tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, List, Optional

import torch
import torch.nn.functional as F
from fairseq.criterions import register_criterion
from fairseq.criterions.wav2vec_criterion import Wav2VecCriterionConfig
from torch import Tensor

from ...adapters.protocols import Model, Sample, Task
from ...metrics import Mean, Perplexity, Ratio, Statistic
from .._base import Criterion, CriterionConfig, Values
from .._flags import flag, within
from ..terms.model import LogKeys


def _cross_entropy(logits: Tensor, target: Tensor, reduction: str = "sum") -> Tensor:
    return F.cross_entropy(logits.float(), target, reduction=reduction)


def _correct(logits: Tensor) -> Tensor:
    """The positive comes first, and wins a tie unless all are equal."""
    return ((logits.argmax(-1) == 0) & (logits.argmin(-1) != 0)).sum()


class Pretraining(Criterion):
    communicates = False
    dynamic_graph = True  # LayerDrop

    def __init__(self, cfg: Any, task: Task) -> None:
        super().__init__(cfg, task)
        self._log_keys = LogKeys(cfg.log_keys)

    def declare(self, *statistics: Statistic) -> None:
        """For the keys whose names only the model knows."""
        if new := [one for one in statistics if one not in self.statistics]:
            self.statistics = (*self.statistics, *new)

    def weighted(self, penalties: Sequence[Any], size: Any) -> Iterator[tuple[int, Tensor]]:
        """The place and value of each of the model's extra losses that has a weight."""
        weights = list(self.cfg.loss_weights)
        weights *= len(penalties) if len(weights) == 1 else 1
        if len(weights) != len(penalties):
            raise ValueError(
                f"--loss-weights has {len(weights)} weights, but the model has {len(penalties)} "
                "extra losses; give one for each, or one for all"
            )
        for place, (weight, penalty) in enumerate(zip(weights, penalties, strict=True)):
            if weight and penalty is not None:
                yield place, weight * penalty.float() * size

    def logged(self, output: Any, losses: Values) -> Values:
        """`losses` and `--log-keys`, as values."""
        values = {**self._log_keys.values(output), **losses}
        self.declare(
            *(
                Mean(x, bits=True) if x.startswith("loss") else Mean(x, per="batches")
                for x in values
            )
        )
        return {**values, "batches": 1}


@dataclass
class HubertConfig(CriterionConfig):
    """Stock's flags. An older copy of fairseq has no HuBERT to take them from."""

    pred_masked_weight: float = flag(1.0, "weight of the masked frames' loss", within())
    pred_nomask_weight: float = flag(0.0, "weight of the other frames' loss", within())
    loss_weights: Optional[List[float]] = flag(None, "weights of the model's extra losses")
    log_keys: List[str] = field(default_factory=list, metadata={"help": "outputs to log"})


@register_criterion("fused_hubert", dataclass=HubertConfig)
class HubertCriterion(Pretraining):
    statistics = (Mean("loss", bits=True), Perplexity(of="loss"))

    def __init__(self, cfg: HubertConfig, task: Task) -> None:
        super().__init__(cfg, task)
        if not (cfg.pred_masked_weight or cfg.pred_nomask_weight):
            raise ValueError("--pred-masked-weight and --pred-nomask-weight are both 0; raise one")
        # Now, since the trainer must know that they are to be maximised.
        for kind in "mu":
            for number in range(len(getattr(task, "dictionaries", None) or ())):
                self._declare_accuracy(f"{kind}_{number}")

    def compute(self, model: Model, sample: Sample) -> Values:
        if "target_list" not in sample:
            raise ValueError("fused_hubert needs the frame labels of --task hubert_pretraining")
        cfg, inputs = self.cfg, {"target_list": sample["target_list"], **sample["net_input"]}
        output = self.pretraining_output(model, inputs)
        losses, counts, total, size = {}, {}, [], 0
        for kind, weight in (("m", cfg.pred_masked_weight), ("u", cfg.pred_nomask_weight)):
            sets, targets = (x(output, kind == "m") for x in (model.get_logits, model.get_targets))
            if weight and not sets:
                name = "masked" if kind == "m" else "nomask"
                raise ValueError(f"--pred-{name}-weight must be 0 with the model's skip_{name}")
            for number, (logits, target) in enumerate(zip(sets, targets, strict=True)):
                losses[f"loss_{kind}_{number}"] = loss = _cross_entropy(logits, target)
                total += [weight * loss] if weight else []
                counts.update(self._accuracy(f"{kind}_{number}", logits))
            size += targets[0].numel() if weight else 0
        if cfg.loss_weights is not None:
            penalties, names = model.get_extra_losses(output)
            penalties, names = (
                ([penalties], [names]) if torch.is_tensor(penalties) else (penalties, names)
            )
            for place, penalty in self.weighted(penalties, size):
                losses[f"loss_{names[place]}"] = penalty
                total.append(penalty)
        sizes = {"sample_size": size, "ntokens": size}
        return {"loss": sum(total), **sizes, **counts, **self.logged(output, losses)}

    def _declare_accuracy(self, name: str) -> tuple[str, str]:
        correct, count = f"correct_{name}", f"count_{name}"
        self.declare(
            Mean(count, per=None, optional=True),
            Mean(correct, per=count, digits=6, optional=True, maximize=True),
        )
        return correct, count

    def _accuracy(self, name: str, logits: Tensor) -> Values:
        correct, count = self._declare_accuracy(name)
        return {count: len(logits), **({correct: _correct(logits)} if len(logits) else {})}


@dataclass
class Wav2VecConfig(CriterionConfig, Wav2VecCriterionConfig):
    pass


@register_criterion("fused_wav2vec", dataclass=Wav2VecConfig)
class Wav2vecCriterion(Pretraining):
    statistics = (
        Mean("loss", bits=True),
        Mean("ntokens", per=None),
        Mean("nsentences", per=None),
        Ratio("accuracy", "correct", "count", digits=5, optional=True, maximize=True),
    )

    def __init__(self, cfg: Wav2VecConfig, task: Task) -> None:
        super().__init__(cfg, task)
        if key := next((x for x in cfg.log_keys if x in ("logits", "target")), None):
            raise ValueError(f"fused_wav2vec cannot log {key!r}; use --criterion wav2vec for that")

    def compute(self, model: Model, sample: Sample, reduction: str = "sum") -> Values:
        if not hasattr(model, "get_logits"):
            raise ValueError(f"fused_wav2vec needs get_logits, which {type(model).__name__} lacks")
        output = self.pretraining_output(model, sample["net_input"])
        logits, target = model.get_logits(output), model.get_targets(sample, output)
        if not logits.numel():
            return {"loss": logits.float().sum(), "sample_size": 0, "ntokens": 0}
        size: Any = target.numel() if self.cfg.infonce else target.long().sum()
        if self.cfg.infonce:
            loss = _cross_entropy(logits, target, reduction)
            values = {"correct": _correct(logits), "count": len(logits)}
        elif logits.shape != target.shape:
            raise ValueError(f"{type(model).__name__} ranks its candidates, so it needs --infonce")
        else:
            weigh = getattr(model, "get_target_weights", lambda *_: None)
            weights = None if (given := weigh(target, output)) is None else given.float()
            loss = F.binary_cross_entropy_with_logits(
                logits.float(), target.float(), weights, reduction=reduction
            )
            values = {}
        if "mask_indices" in sample["net_input"]:
            size = sample["net_input"]["mask_indices"].sum()
        size, parts = sample.get("sample_size", size), [loss]
        if self.cfg.loss_weights is not None:
            penalties = model.get_extra_losses(output)
            penalties = [penalties] if torch.is_tensor(penalties) else penalties
            parts += [penalty for _, penalty in self.weighted(penalties, size)]
        losses = {f"loss_{place}": part for place, part in enumerate(parts) if len(parts) > 1}
        values.update(self.logged(output, losses), sample_size=size, ntokens=size)
        return {"loss": sum(parts), **values}

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        return self.compute(model, sample, "none")
