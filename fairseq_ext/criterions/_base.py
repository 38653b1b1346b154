"""The base class: everything about fairseq's trainer that a criterion should not have to know."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import torch
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass import FairseqDataclass
from omegaconf import II
from torch import Tensor, nn

from .. import metrics
from ..adapters.batches import NoiseFunction, encode_in_chunks, split_views, two_views
from ..adapters.generation import (
    references_of,
    refuse_if_cannot_generate,
    sample_targets,
    with_targets,
)
from ..adapters.heads import CtcHead, Head, Plan, Runner, ctc_heads, encoder_ctc_head, token_heads
from ..adapters.model import direct_gelu, inside_forward, uncompiled, unwrap, weights
from ..adapters.protocols import Model, Sample, Task
from ..adapters.speech import SpeechReader
from ..adapters.trainer import Step, TrainerHooks, num_updates
from ..functional import LOG_PROBS, check_choice, check_range, linear_cross_entropy, to_device
from ..metrics import Mean, Statistic
from ._flags import (
    check_flags,
    defaults_of,
    flag,
    flags_of_others,
    lone_flags,
    own_flags,
    refuse_idle,
    within,
)
from ._monitor import Monitor
from ._sentences import GenerationReport, Sentences, reports_generation

Values = dict[str, Any]
H = TypeVar("H", Head, CtcHead)

_FOR_TRAINING = (
    *("running_statistics", "running_keys", "running_window", "term_gradients_every"),
    *("drop_worst_ratio", "drop_worst_after", "sentence_weights", "corpus_weights", "loss_ramps"),
)
IN_TRAINING_ONLY = "in validation, since it acts only in training; leave it out"


@dataclass
class CriterionConfig(FairseqDataclass):
    """The flags that every criterion has. Subclass it to add your own."""

    running_statistics: bool = flag(False, "log windowed statistics, timings and peak memory")
    running_keys: str = flag(
        "loss,gnorm", "the logged values to keep windowed statistics of", needs="running_statistics"
    )
    running_window: int = flag(
        20, "how many updates the window holds", within(1), needs="running_statistics"
    )
    # --task sentence_prediction reads these two, and fairseq would fail on their absence before any
    # criterion could explain. As interpolations they get no flag; `tpu` is a key that is False.
    regression_target: Any = II("common.tpu")
    classification_head_name: Any = II("criterion._name")

    def _get_type(self, attribute_name: str) -> Any:
        """The type that the command line parses."""
        field = self.__dataclass_fields__[attribute_name]
        return float if "number" in field.metadata else field.type


class Criterion(FairseqCriterion):
    """Subclass this, implement `compute`, and declare what to log in `statistics`.

    The base keeps gradients synchronised, ignores dummy batches, and reduces the statistics
    exactly over micro-batches, ranks and the validation set.
    """

    statistics: Sequence[Statistic] = (Mean("loss"),)
    communicates: bool = True
    """Whether `compute` may start a collective. If so, no rank can skip a batch alone."""
    dynamic_graph: bool = False
    """Whether a batch may leave parameters unused, or run the model more than once."""
    obstacle_to_sharding: str | None = None
    """Why --ddp-backend fully_sharded must be refused, if it must."""
    padding_idx: int
    # The trainer calls `reduce_metrics` on the class, but the instance may have added statistics.
    _statistics_in_use: ClassVar[Sequence[Statistic] | None] = None
    _reporter_class = metrics.Reporter

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        metrics.check_declared(cls.__name__, cls.statistics)
        cls._statistics_in_use = None

    def __init__(self, cfg: CriterionConfig, task: Task) -> None:
        super().__init__(task)
        check_flags(_config_class(type(self)), cfg)
        for statistic in self.statistics:
            statistic._check_usable()
        self.cfg: Any = cfg
        self._reporter = self._reporter_class(partial(getattr, self, "statistics"))
        self._hooks = hooks = TrainerHooks(self._reporter)
        self._runner, self._speech = Runner(task), SpeechReader()
        self._sentences = Sentences(cfg, task)
        self._generation: GenerationReport | None = None
        self._add_reports(task)
        if cfg.running_statistics:
            hooks.monitor = Monitor(cfg.running_keys, cfg.running_window, hooks).run
        hooks.gradients.every = getattr(cfg, "term_gradients_every", 0)

    def _add_reports(self, task: Task) -> None:
        if reports_generation(self.cfg):
            self._generation = GenerationReport(self.cfg, task, self._sentences)

    @classmethod
    def _own_flags(cls, task_class: type | None) -> list[str]:
        return own_flags(_config_class(cls), cls.__name__, task_class)

    @classmethod
    def _idle_flags(cls, cfg: Any, training: bool) -> Iterator[tuple[str, str]]:
        """Those that would do nothing if they were given, each with the reason."""
        if not training:
            yield from ((name, IN_TRAINING_ONLY) for name in _FOR_TRAINING)
        yield from lone_flags(_config_class(cls), cfg)

    def _check_flags(self, trainer: Any) -> None:
        """Not in `__init__`, since a checkpoint that has an idle flag must still open."""
        self._adopt_statistics()
        defaults = defaults_of(_config_class(type(self)))
        idle = dict(self._idle_flags(self.cfg, training=True))
        if self._generation and trainer.cfg.dataset.disable_validation:
            idle["report_generation"] = "with --disable-validation; leave one out"
        if given := {name for name in idle if getattr(self.cfg, name) != defaults[name]}:
            refuse_idle(idle.items(), given - flags_of_others(trainer))

    @classmethod
    def _check_validation(
        cls, stored: Mapping[str, Any], given: Mapping[str, Any], task_class: type | None
    ) -> None:
        """For fairseq-validate. A flag that repeats the checkpoint's own is no request."""
        before = {**defaults_of(_config_class(cls)), **stored}
        changed = [x for x in cls._own_flags(task_class) if given.get(x, before[x]) != before[x]]
        asked = [name for name in changed if given[name] or name not in _FOR_TRAINING]
        refuse_idle(cls._idle_flags(SimpleNamespace(**{**before, **given}), training=False), asked)

    def _stored_config(self, job: Any) -> Any:
        return job

    def _begin(self, trainer: Any) -> None:
        if self._generation:
            self._generation.before_training(trainer)
        self.before_training(trainer)

    def __setattr__(self, name: str, value: Any) -> None:
        # A module would be registered, and then stay hidden behind the method of its name.
        if name == "step" or (isinstance(value, nn.Module) and name in vars(Criterion)):
            raise AttributeError(
                f"{type(self).__name__} sets self.{name}, which is Criterion's own; rename yours"
            )
        super().__setattr__(name, value)

    def compute(self, model: Model, sample: Sample) -> Values:
        """Return `loss`, summed over the batch, its `sample_size`, and the statistics' values.

        `model` has no data-parallel wrapper, and any of its parameters and methods may be used.
        `ntokens` and `nsentences` default to the sample's. Leave `sample` unchanged.

        With `terms`, a dict of losses, the one that makes an update fail is named. With `parts`, a
        function that returns such a dict, and a `TermWeightsConfig`, each gets a `gnorm_<name>`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement compute(model, sample)")

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        """For a task that passes `reduce=False`. Its `loss` is handed on as it is."""
        return self.compute(model, sample)

    def before_training(self, trainer: Any) -> None:
        """Called once by fairseq's trainer, when the data is loaded. Raise to refuse the job."""

    def around_update(self, update: Callable[[], Any]) -> Any:
        """Call `update`, a whole update of the trainer, and return its result: None if skipped."""
        return update()

    @property
    def step(self) -> Step:
        """Where in the run this call is."""
        return self._hooks.step

    def head(
        self,
        model: Model,
        sample: Sample,
        *,
        ignore_prefix_size: int = 0,
        masked_lm: bool = False,
        logits: bool | None = None,
        read: Callable[[Any], Any] | None = None,
    ) -> Head:
        """Run the model on the batch, up to its projection onto the vocabulary where that is safe.

        Args:
            ignore_prefix_size: leave out the first positions of each target.
            masked_lm: score the model's first output, and not its `get_normalized_probs`.
            logits: what to give if the head is not fused. By default the logits, or if the model
                has none its log-probabilities. True demands the first, and False the second.
            read: is given the model's output, and may use its logits.
        """
        plan = Plan(model, sample, logits=logits is not False, read=read)
        return _checked(self._heads(plan, ignore_prefix_size, masked_lm), plan, logits)[0]

    def twin_heads(
        self,
        model: Model,
        sample: Sample,
        *,
        ignore_prefix_size: int = 0,
        masked_lm: bool = False,
        logits: bool | None = None,
        read: Callable[[Any], Any] | None = None,
        noise: NoiseFunction | None = None,
        separate: bool = False,
        same_masks: bool = False,
    ) -> tuple[Head, Head]:
        """Two heads of the same batch that differ in their `features`, by dropout and `noise`.

        `noise(x)` is added to the second view's input embeddings, or floating-point input, `x`.
        They come from one pass over a doubled batch, unless `separate` or `read` asks for two, so
        that each has its own `output`. With `same_masks`, a speech model masks the same frames in
        both. The other arguments are those of `head`.
        """
        plan = Plan(model, sample, views=2, logits=logits is not False, read=read)
        plan.noise, plan.separate, plan.same_masks = noise, separate, same_masks
        first, second = _checked(self._heads(plan, ignore_prefix_size, masked_lm), plan, logits)
        return first, second

    def _heads(self, plan: Plan, prefix: int, first_output: bool) -> list[Head]:
        return token_heads(
            self._runner,
            plan,
            prefix=prefix,
            first_output=first_output,
            on_host=self._hooks.on_host,
        )

    def ctc_heads(
        self,
        model: Model,
        sample: Sample,
        *,
        views: int = 1,
        noise: NoiseFunction | None = None,
        same_masks: bool = False,
        mask_factor: float = 1.0,
        layers: Sequence[int] = (),
        logits: bool | None = False,
        read: Callable[[Any], Any] | None = None,
        separate: bool = False,
    ) -> list[CtcHead]:
        """Run a CTC model on the batch, for a head per view. They differ by dropout and masks.

        `mask_factor` multiplies the model's `mask_prob`, and `layers`, counted from 1, are scored
        too. The other arguments are those of `twin_heads`.
        """
        check_choice("views", str(views), ("1", "2"))
        plan = Plan(model, sample, views=views, logits=logits is not False, read=read)
        plan.noise, plan.separate, plan.same_masks = noise, separate, same_masks
        plan.mask_factor, plan.layers = mask_factor, layers
        return _checked(ctc_heads(self._runner, plan), plan, logits)

    def encoder_ctc_head(self, model: Model, output: Any, sample: Sample) -> CtcHead:
        """What `model.get_ctc_output` scores, from the `output` of an encoder-decoder."""
        return encoder_ctc_head(model, output, sample)

    def twin_outputs(
        self,
        model: Model,
        sample: Sample,
        run: Callable[[Sample], Tensor],
        *,
        noise: NoiseFunction | None = None,
        separate: bool = False,
        detach: bool = False,
    ) -> tuple[Tensor, ...]:
        """As `twin_heads`, for any batch-first result of `run(net_input)`.

        With `detach`, no gradient reaches the noised embeddings.
        """
        net_input, sentences = sample["net_input"], _batch_sizes(sample)["nsentences"]
        results = []
        for inputs in two_views(
            model,
            net_input,
            sentences,
            self._runner.layout,
            noise,
            detach=detach,
            separate=separate,
        ):
            with inputs() as changed:
                results.append(run(changed))
        return split_views(results)

    def chunked_outputs(self, model: Model, sample: Sample, size: int) -> list[Any]:
        """The model's output for each `size` sentences. The backward pass runs each chunk again."""
        sentences = _batch_sizes(sample)["nsentences"]
        return encode_in_chunks(model, sample["net_input"], sentences, size, self._runner.layout)

    def pretraining_output(self, model: Model, inputs: Sample) -> Any:
        """`model(**inputs)`. HuBERT's and wav2vec 2.0's logits are made in far less memory."""
        return self._speech(model, inputs)

    def sample_sentences(self, model: Model, sample: Sample, count: int) -> Tensor:
        """`[B, count, T]`: targets drawn from the model, with no dropout. A repeat is all padding.

        They depend on --seed and the batch's place alone.
        """
        check_range("count", count, 1)
        refuse_if_cannot_generate(model, "sampling")
        how = self.padding_idx, self._sentences.prefix, self.step.generator()
        return sample_targets(uncompiled(model), sample, count, *how)

    def sentence_head(self, model: Model, sample: Sample, targets: Tensor) -> Head:
        """With a row for each of the `[B, K, T]` `targets` that is not all padding.

        The encoder runs once for each source.
        """
        model = uncompiled(model)
        with with_targets(model, sample, targets, self.padding_idx, self._runner.layout) as batch:
            return self.head(model, batch, ignore_prefix_size=self._sentences.prefix)

    def sentence_log_probs(self, model: Model, sample: Sample, targets: Tensor) -> Tensor:
        """`[B, K]`, each target's summed log-probability; -inf for one that is all padding."""
        head = self.sentence_head(model, sample, targets)
        losses = linear_cross_entropy(
            head.features,
            head.weight,
            head.host_target,
            bias=head.bias,
            ignore_index=self.padding_idx,
            reduction="none",
            backend=getattr(self.cfg, "loss_backend", "auto"),
        ).loss
        present = to_device((targets != self.padding_idx).any(-1), losses.device)
        return losses.new_full(present.shape, -torch.inf).masked_scatter(present, -losses.sum(1))

    def texts(self, model: Model, sample: Sample, targets: Tensor | None = None) -> list[Any]:
        """Each reference as text, or for each source a list with the text of each of `targets`."""
        references, text = references_of(sample, self.padding_idx), self._sentences.text
        if targets is None:
            return [self._sentences.real_text(model, reference) for reference in references]
        pairs = zip(references, targets.tolist(), strict=True)
        return [[text(model, reference, row) for row in rows] for reference, rows in pairs]

    def languages(self, model: Model, sample: Sample) -> list[str]:
        """The code of each reference's language, for `Bleu`. Empty where the job does not say."""
        references = references_of(sample, self.padding_idx)
        return [self._sentences.language(model, reference) for reference in references]

    def on_host(self, target: Tensor) -> Tensor:
        """`target.cpu()`, but with no wait for the device if it is the batch's own `target`."""
        return self._hooks.on_host(target)

    @staticmethod
    def num_updates(model: Model) -> int:
        """`self.step.num_updates`, for code that has the model but no criterion."""
        return num_updates(model)

    def forward(
        self, model: Model, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Any, Values]:
        return self._pass(model, sample, self.compute if reduce else self.compute_unreduced, reduce)

    def _pass(
        self, model: Model, sample: Sample, compute: Callable[[Model, Sample], Values], reduce: bool
    ) -> tuple[Tensor, Any, Values]:
        self._adopt_statistics()
        if not sample:
            # fairseq-validate hands a rank that has run out of batches an empty one.
            return Tensor([0]).sum(), 0, {}
        values, hooks = _batch_sizes(sample), self._hooks

        def compute_loss(unwrapped: Model) -> Tensor:
            with direct_gelu(unwrapped):
                values.update(compute(unwrapped, sample))
            if "loss" not in values or "sample_size" not in values:
                raise ValueError(
                    f"{type(self).__name__}.compute must return 'loss' and 'sample_size', "
                    f"got: {', '.join(values)}"
                )
            if self._generation and not (unwrapped.training or self.step.is_dummy_batch):
                values.update(self._generation.values(uncompiled(unwrapped), sample))
            loss = values["loss"].sum() if reduce else values["loss"]
            if self.dynamic_graph and torch.is_grad_enabled() and not loss.requires_grad:
                # A batch with nothing to learn must still take part in the backward pass.
                trained = (weight for weight in weights(unwrapped) if weight.requires_grad)
                loss = loss + sum(weight.flatten()[:0].sum() for weight in islice(trained, 1))
            if "terms" in values:
                hooks.faults.note(values["terms"])
            if callable(parts := values.pop("parts", None)) and hooks.gradients.every:
                hooks.gradients.watch(loss, parts)
            return loss

        with hooks.call(model):
            wrapper = unwrap(model) if hooks.bypasses_ddp else model
            loss = inside_forward(wrapper, sample.get("net_input", {}), compute_loss)
        self._adopt_statistics()
        # A criterion inside another leaves dummy batches to that one.
        if hooks.step.is_dummy_batch and hooks.statistics is self._reporter:
            return loss * 0, values["sample_size"] * 0, {}
        output = self._reporter.output(values, task_may_add=hooks.in_step)
        if model.training and not hooks.in_step:
            self._reporter.warn_of_missing()
        return loss, values["sample_size"], output

    def _adopt_statistics(self) -> None:
        # Here, since a subclass may replace its statistics at any time.
        scores = self._generation.statistics if self._generation else ()
        if absent := [x for x in scores if x not in self.statistics]:
            self.statistics = (*self.statistics, *absent)
        if type(self)._statistics_in_use is not self.statistics:
            metrics.check_declared(type(self).__name__, self.statistics)
            type(self)._statistics_in_use = self.statistics

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[Values]) -> None:
        metrics.log(cls._statistics_in_use or cls.statistics, logging_outputs)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


def _config_class(criterion_class: type) -> type:
    config_class = getattr(criterion_class, "__dataclass", CriterionConfig)
    if not issubclass(config_class or object, CriterionConfig):
        raise TypeError(
            f"register {criterion_class.__name__} with dataclass=CriterionConfig, or a "
            "subclass of it"
        )
    return config_class


def _checked(heads: list[H], plan: Plan, demands_logits: bool | None) -> list[H]:
    """Asking for the weight also unpacks them, before the caller's code can change anything."""
    if heads[0].weight is LOG_PROBS and demands_logits:
        raise ValueError(
            f"the criterion asks for logits, but {type(plan.model).__name__} normalises in its own "
            "way, with no log-softmax at the end; leave out logits=True, and score its "
            "log-probabilities"
        )
    return heads


def _batch_sizes(sample: Sample) -> Values:
    sentences = sample.get("nsentences")
    if sentences is None:
        sentences = next((len(sample[key]) for key in ("id", "target") if key in sample), 0)
    return {"nsentences": sentences, "ntokens": sample.get("ntokens", sentences)}
