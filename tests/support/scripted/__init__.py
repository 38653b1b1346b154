"""A --user-dir with a model whose losses follow a script, and a criterion with every statistic."""

import os
import sys
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from fairseq.criterions import register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from fairseq_ext import metrics
from fairseq_ext.criterions import Criterion, CriterionConfig


@register_model("scripted")
class Scripted(BaseFairseqModel):
    @staticmethod
    def add_args(parser):
        parser.add_argument("--script", default="steady")

    @classmethod
    def build_model(cls, args, task):
        model = cls()
        model.script = args.script
        model.embed = torch.nn.Embedding(len(task.source_dictionary), 4)
        model.rare = torch.nn.Linear(4, 1)
        return model

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        x, length = self.embed(src_tokens), src_tokens.shape[1]
        losses = {"main": x.square().sum(), "rare": self.rare(x).square().sum()}
        out = {"losses": losses, "sample_size": len(x), "length": length, "pair": x[0, -1, :2]}
        out.update(logs={"rows": len(x)}, correct=len(x), count=4 * len(x))
        if self.script == "sometimes":
            losses["rare"] = self.rare(x).square() if length % 2 else None
            losses["main"] = losses["main"] if length > 4 else None
            out["odd" if length % 2 else "even"] = torch.tensor(3.0) if length % 2 else 8
        elif self.script == "nan":
            losses["rare"] = losses["rare"] * torch.nan
        elif self.script == "slow":
            time.sleep(0.2)
        elif self.script == "fails" and "FAIL_AFTER" in os.environ and dist.get_rank():
            self.batches = getattr(self, "batches", 0) + self.training
            if self.batches == 2:
                while not os.path.exists(os.environ["FAIL_AFTER"]):
                    time.sleep(0.05)
                raise IndexError("a bad batch")
        return out


register_model_architecture("scripted", "scripted")(lambda args: None)


@dataclass
class ScriptedConfig(FairseqDataclass):
    script: str = "steady"


@register_model("scripted_with_dataclass", dataclass=ScriptedConfig)
class ScriptedWithDataclass(Scripted):
    add_args = vars(BaseFairseqModel)["add_args"]


@dataclass
class UnresolvedConfig(ScriptedConfig):
    """As AV-HuBERT's, which never reads that key."""

    unread: str = "${task.absent}"


@register_model("scripted_unresolved", dataclass=UnresolvedConfig)
class ScriptedUnresolved(ScriptedWithDataclass):
    pass


STATISTICS = (
    metrics.Mean("loss"),
    metrics.Sum("words"),
    metrics.Mean("long_length", per="long_rows"),
    metrics.Ratio("even_share", "even", "words", scale=100),
    metrics.Maximum("peak"),
    metrics.ConfusionMatrix("classes"),
    metrics.Correlation("pearson"),
)


def row_values(tokens):
    """Values that depend on each row alone, so that batching must not change their reduction."""
    live = tokens != 1
    lengths, sums = live.sum(1), (tokens * live).sum(1)
    values = {
        "words": live,
        "even": live & (tokens % 2 == 0),
        "peak": -sums,
        "classes": (torch.nn.functional.one_hot(sums % 3, 3), lengths % 3, 1),
        "pearson": (lengths, sums),
    }
    if (long := lengths > 6).any():
        values.update(long_length=lengths[long], long_rows=int(long.sum()))
    return values


@register_criterion("every_statistic", dataclass=CriterionConfig)
class EveryStatistic(Criterion):
    statistics = STATISTICS
    communicates = False

    def compute(self, model, sample):
        loss = sum(model(**sample["net_input"])["losses"].values())
        return {"loss": loss, "sample_size": 1, **row_values(sample["net_input"]["src_tokens"])}


@register_task("compiled_translation", dataclass=TranslationConfig)
class CompiledTranslation(TranslationTask):
    def build_model(self, *args, **kwargs):
        def backend(graph, _):
            print("compiling a graph", flush=True)
            return graph.forward

        return torch.compile(super().build_model(*args, **kwargs), backend=backend)


@register_criterion("communicating", dataclass=CriterionConfig)
class Communicating(Criterion):
    """It never looks at `self.step`, so nothing announces its collective."""

    def compute(self, model, sample):
        loss = sum(model(**sample["net_input"])["losses"].values())
        if model.training:
            dist.all_reduce(torch.ones(1))
        return {"loss": loss, "sample_size": 1}


@register_criterion("reports_step", dataclass=CriterionConfig)
class ReportsStep(Criterion):
    statistics = (metrics.Mean("loss"), metrics.Maximum("peak"), metrics.Mean("first_pair"))

    def compute(self, model, sample):
        step, loss = self.step, model(**sample["net_input"])[0].square().sum()
        noise = float(torch.rand((), generator=step.generator()))
        ranks = 1 if step.group is None else step.group.size()
        facts = step.num_updates, step.micro_batch, step.is_dummy_batch, step.sub_model, ranks
        sys.stdout.write(f"STEP {(model.training, *facts, self.num_updates(model), noise)}\n")
        first = {"first_pair": 3} if step.sub_model.endswith("tgt") else {}
        return {"loss": loss, "sample_size": 1, "peak": torch.tensor(7), **first}


@register_task("unsummable_translation", dataclass=TranslationConfig)
class UnsummableTranslation(TranslationTask):
    """Logs what cannot be added up: text, and ids whose number varies."""

    @staticmethod
    def logging_outputs_can_be_summed(criterion):
        return False

    def valid_step(self, sample, model, criterion):
        loss, size, log = super().valid_step(sample, model, criterion)
        return loss, size, {**log, "text": "words", "ids": sample["id"]}

    def reduce_metrics(self, logging_outputs, criterion):
        super().reduce_metrics(logging_outputs, criterion)
        for log in logging_outputs:
            if "ids" in log:
                print("SEEN", log["text"], sorted(log["ids"].tolist()))


@register_model("self_regularised")
class SelfRegularised(TransformerModel):
    """A translation model with losses of its own, of which some batches have only one."""

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        model.rare = torch.nn.Linear(args.decoder_embed_dim, 1)
        return model

    def get_losses(self, net_output, sample):
        states = net_output[1]["inner_states"][-1].transpose(0, 1)[sample["target"] != 1]
        rare = self.rare(states).square() if sample["ntokens"] % 2 else None
        return {"size": states[:, 0].square(), "rare": rare}


register_model_architecture("self_regularised", "self_regularised")(base_architecture)
