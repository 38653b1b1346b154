"""`contrastive`: CLIP's and SigLIP's losses, with negatives from all ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions import register_criterion

from ...adapters.protocols import Model, Sample, Task
from ...functional import ALONE, contrastive_loss, siglip_loss
from ...metrics import Mean
from .._base import Criterion, CriterionConfig, Values
from .._flags import BackendConfig, choice, flag, within


@dataclass
class ContrastiveConfig(BackendConfig, CriterionConfig):
    contrastive_loss: str = choice(("clip", "siglip"), "the loss")
    max_logit_scale: float = flag(100.0, "cap on the model's logit_scale", within(open_low=True))
    gradient_cache_size: int = flag(0, "encode this many pairs at a time; 0 is all", within())


@register_criterion("contrastive", dataclass=ContrastiveConfig)
class ContrastiveCriterion(Criterion):
    cfg: ContrastiveConfig
    statistics = (
        Mean("loss", bits=True),
        Mean("accuracy_a_to_b", maximize=True),
        Mean("accuracy_b_to_a", maximize=True),
        Mean("logit_scale"),
    )
    dynamic_graph = True  # a logit_bias is unused under clip

    def __init__(self, cfg: ContrastiveConfig, task: Task) -> None:
        super().__init__(cfg, task)
        if cfg.gradient_cache_size:
            self.obstacle_to_sharding = (
                "--gradient-cache-size runs the model once per chunk, and ranks may have "
                "different numbers of chunks"
            )

    def compute(self, model: Model, sample: Sample) -> Values:
        cfg, output = self.cfg, self._encode_pairs(model, sample)
        # A dummy batch takes part in the collectives, with no rows.
        rows = slice(0 if self.step.is_dummy_batch else None)
        a, b = (
            F.normalize(output[key].float(), dim=-1).to(output[key].dtype)[rows] for key in "ab"
        )
        scale = torch.as_tensor(output["logit_scale"]).float().clamp(max=cfg.max_logit_scale)
        pair_ids = output.get("pair_ids", sample.get("pair_ids"))
        # Validating within a batch makes the result the same on any number of ranks.
        group = self.step.group if model.training else ALONE
        options: dict[str, Any] = {"logit_scale": scale, "group": group, "reduction": "sum"}
        options["backend"] = cfg.loss_backend
        options["pair_ids"] = None if pair_ids is None else pair_ids[rows]
        if cfg.contrastive_loss == "clip":
            result = contrastive_loss(a, b, **options)
        else:
            result = siglip_loss(a, b, logit_bias=output["logit_bias"], **options)
        return {
            "loss": result.loss,
            "sample_size": len(a),
            "accuracy_a_to_b": 100 * result.correct_a_to_b,
            "accuracy_b_to_a": 100 * result.correct_b_to_a,
            "logit_scale": scale * len(a),
        }

    def _encode_pairs(self, model: Model, sample: Sample) -> Values:
        if chunk_size := self.cfg.gradient_cache_size:
            outputs = self.chunked_outputs(model, sample, chunk_size)
        else:
            outputs = [model(**sample["net_input"])]
        first, needed = outputs[0], ["a", "b", "logit_scale"]
        needed += ["logit_bias"] if self.cfg.contrastive_loss == "siglip" else []
        if not isinstance(first, Mapping) or not set(needed) <= first.keys():
            found = (
                f"the keys {', '.join(first)}"
                if isinstance(first, Mapping)
                else type(first).__name__
            )
            raise ValueError(
                "--criterion contrastive needs the model to return a dict with "
                f"{', '.join(needed)}; {type(model).__name__} returned {found}"
            )
        if len(outputs) == 1:
            return dict(first)
        per_row = [key for key in ("a", "b", "pair_ids") if first.get(key) is not None]
        return {**first, **{key: torch.cat([output[key] for output in outputs]) for key in per_row}}
