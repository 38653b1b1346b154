"""Every subset of the terms on every likelihood, against one plain formula in fp64."""

import copy
import math
from contextlib import ExitStack
from functools import cache, partial
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from fairseq import checkpoint_utils

from fairseq_ext.criterions import Noise, Step
from fairseq_ext.tools.classification.prepare import prepare
from tests.support.catalogue import JOBS
from tests.support.commands import TRANSFORMER, train
from tests.support.models import MASKED_LM, SPEECH, build, folder_for, gradients, logged
from tests.support.references import ALLOWANCE, INTERPRETED, best, objective, token_losses
from tests.support.tables import CLASSIFIER, labelled_rows, write_csv

SMOOTHED = "fused_label_smoothed_cross_entropy"
SMOOTHING = "--label-smoothing 0.1 --report-accuracy"
CLASSES = "--criterion sentence_prediction_r3f"
# The model, and the criterion.
LIKELIHOODS = {
    "smoothed": (TRANSFORMER, f"--criterion {SMOOTHED} {SMOOTHING}"),
    "plain": (TRANSFORMER, "--criterion fused_cross_entropy"),
    "masked": (MASKED_LM, "--criterion fused_masked_lm"),
    "ctc": (SPEECH, f"--criterion {SMOOTHED}_with_ctc {SMOOTHING} --ctc-weight 0.3"),
    "alignment": (
        JOBS[f"{SMOOTHED}_with_alignment"][0],
        f"--criterion {SMOOTHED}_with_alignment {SMOOTHING} --alignment-lambda 0.5",
    ),
    "classes": (f"{CLASSIFIER} --num-classes 3", f"{CLASSES} --label-smoothing 0.1"),
    "regression": (f"{CLASSIFIER} --num-classes 1", f"{CLASSES} --regression-target"),
}
TOKEN_LEVEL = list(LIKELIHOODS)[:5]
FLAGS = {
    "r3f": "--eps 0.1 --r3f-lambda 0.7",
    "rdrop": "--rdrop-alpha 3",
    "distill": "--teacher-path {teachers} --distill-alpha 0.3 --distill-temperature {temperature}",
    "model": "--loss-weights own=0.8 --loss-ramps own=10",
}
SUBSETS = [",".join(names) or "none" for n in range(5) for names in combinations(FLAGS, n)]
EVERY_TERM, UPDATE = SUBSETS[-1], 5


@pytest.fixture(scope="module")
def prepared(data, tables, tmp_path_factory):
    """Gives a likelihood's data, and the checkpoints and the models of two teachers."""

    @cache
    def make(model):
        folder, source, flags = tmp_path_factory.mktemp("teachers"), data, ""
        if CLASSIFIER in model:
            source, flags = tables / "data", "--criterion sentence_prediction"
        if "--num-classes 1" in model:
            rows = [(text, len(label) / 4) for text, label in labelled_rows(20, 0)]
            table = write_csv(folder / "rows.csv", rows, ("text", "score"))
            prepare({"train": table, "valid": table}, source := folder / "data", regression=True)
            flags += " --regression-target --lr 0.01"
        flags += " --max-update 2 --save-interval-updates 1 --disable-validation --seed 2"
        train(folder_for(source, model), folder, flags, model=model, user_dir=None)
        paths = [str(folder / f"checkpoint_1_{update}.pt") for update in (1, 2)]
        teachers, _ = checkpoint_utils.load_model_ensemble(paths)
        return source, ":".join(paths), [teacher.double().eval() for teacher in teachers]

    return lambda likelihood: make(LIKELIHOODS[likelihood][0])


def embeddings(model):
    """Where R3F's noise goes, if not on audio, and where the views are made to differ."""
    if not hasattr(model, "decoder"):
        return (model.encoder.sentence_encoder.embed_tokens,) * 2
    return getattr(model.encoder, "embed_tokens", None), model.decoder.embed_tokens


def drop(features):
    """Stands in for the second view's dropout, so that the formula need not repeat its draws."""
    return features * (torch.arange(features.shape[-1]) % 3 > 0)


def supply_a_loss(model):
    """It is no sum over sentences, so that a loss of both views together would show."""
    states, last = [], [layer for layer in model.modules() if hasattr(layer, "fc2")][-1]
    last.fc2.register_forward_hook(lambda _, __, output: states.append(output.float()))
    model.register_forward_hook(lambda _, __, out: (out[0], {**out[1], "states": states.pop()}))
    model.get_losses = lambda output, _: {"own": output[1]["states"].square().mean().add(1) ** 2}


class Case:
    def __init__(self, prepared, likelihood, terms, flags="", dtype=torch.float32):
        self.likelihood, self.terms = likelihood, terms.split(",")
        source, paths, self.teachers = prepared(likelihood)
        self.temperature = 1 if likelihood == "regression" else 2
        given = " ".join(FLAGS.get(term, "") for term in self.terms)
        given = given.format(teachers=paths, temperature=self.temperature)
        words = f"{' '.join(LIKELIHOODS[likelihood])} --loss-terms {terms} {given} {flags}"
        _, model, self.criterion, self.sample = build(source, words, sentences=4)
        # RoBERTa starts from weights so small that every KL would be lost in the tolerance.
        for weight in model.parameters() if not hasattr(model, "decoder") else ():
            weight.data += torch.randn_like(weight) / 4
        self.model = model.to(dtype)
        self.exact = copy.deepcopy(model).double()
        self.half = copy.deepcopy(model) if dtype == torch.float16 else None
        for network in filter(None, (model, self.exact, self.half)) if "model" in terms else ():
            supply_a_loss(network)
        self._second = None
        embeddings(model)[1].register_forward_hook(self._drop_in_second_view)

    def _drop_in_second_view(self, module, tokens, output):
        if len(output) == 8:
            return torch.stack([output[0::2], drop(output[1::2])], 1).flatten(0, 1)
        return drop(output) if next(self._second, False) else output

    def unfuse(self):
        self.model.fused_head = lambda **_: None

    def ours(self, training=True):
        self._second = iter([False, True])
        for update in (0, UPDATE):  # a change of the count starts the noise afresh
            self.model.set_num_updates(update)
            self.criterion.step.num_updates = 0
        dtype = next(self.model.parameters()).dtype
        sample = {**self.sample, "net_input": cast(self.sample["net_input"], dtype)}
        return self.criterion(self.model.train(training), sample)

    def _forward(self, model, second=False):
        inputs = cast(self.sample["net_input"], next(model.parameters()).dtype)
        source, differing = embeddings(model)
        noise, classifier = Noise(Step(UPDATE), 0.1), self.likelihood not in TOKEN_LEVEL

        def noised(_, __, output):
            return (output.detach() if classifier else output) + noise(output)

        with ExitStack() as hooks:
            if second:
                hooks.enter_context(differing.register_forward_hook(lambda *x: drop(x[2])))
            if second and "r3f" in self.terms and source is None:
                frames = inputs["src_tokens"]
                heard = torch.arange(frames.shape[1]) < inputs["src_lengths"][:, None]
                inputs["src_tokens"] = frames + noise(frames) * heard[..., None]
            elif second and "r3f" in self.terms:
                hooks.enter_context(source.register_forward_hook(noised))
            head = {"classification_head_name": "sentence_classification_head"}
            return model(**inputs, **(head if classifier else {}))

    def _sentence_loss(self, model, output):
        sample = self.sample
        if self.likelihood == "ctc":
            log_probs, frames = model.get_ctc_output(output, sample)
            lengths = frames, sample["target_lengths"]
            return 0.3 * F.ctc_loss(log_probs, sample["target"], *lengths, 0, "sum", True)
        if self.likelihood == "alignment":
            source, target = sample["alignments"].T
            attention = output[1]["attn"][0].flatten(0, 1)[target, source]
            return -0.5 * (attention.log() * sample["align_weights"]).sum()
        return 0

    def plain(self, training=True, ratio=0, model=None):
        """The loss, its sample size, and some of the log."""
        model = (model or self.exact).train(training)
        on = [term for term in self.terms if training or term == "model"]
        outputs = [
            self._forward(model, x) for x in [False, True][: 1 + bool({"r3f", "rdrop"} & {*on})]
        ]
        views, scored = [output[0] for output in outputs], 1 + ("rdrop" in on)
        dtype = views[0].dtype
        teachers = [
            self._forward(t)[0].detach().to(dtype) for t in self.teachers * ("distill" in on)
        ]
        tokens = self.likelihood in TOKEN_LEVEL
        target = self.sample["target"] if tokens else self.sample["target"].flatten()
        live = target != 1 if tokens else torch.ones(4, dtype=torch.bool)
        scale = int(live.sum()) / 4
        alpha = 0.3 * bool(teachers)
        weight = 0.7 * scale * ("r3f" in on) + 1.5 * ("rdrop" in on)
        smoothing = 0.1 * ("smoothing" in LIKELIHOODS[self.likelihood][1])
        own = partial(token_losses, target=target, smooth_over="others", ignore=1 if tokens else -1)
        log = {}
        if self.likelihood == "regression":
            views = [view[:, 0] for view in views]
            between = (views[0] - views[-1]) ** 2
            taught = sum((v - sum(teachers)[:, 0] / 2) ** 2 for v in views[:scored] if teachers)
            hard = sum((view - target) ** 2 for view in views[:scored])
            losses, log["mse"] = (
                (1 - alpha) * hard + alpha * taught + weight * between,
                hard.mean() / scored,
            )
        else:
            how = {"scored": scored, "kl_weight": weight, "alpha": alpha, "temperature": 2}
            smoothed = partial(own, label_smoothing=smoothing)
            losses, between, taught = objective(views, teachers, smoothed, **how)
            hits = [view.argmax(-1)[live] == target[live] for view in views[:scored]]
            log["accuracy"] = 100 * torch.stack(hits).double().mean()
            log["ppl"] = (sum(own(v).sum() for v in views[:scored]) / scored / live.sum()).exp()
        kept = best(smoothed(views[0]), live, ratio) if ratio else live
        size = int(kept.sum())
        loss = losses[kept].sum() + sum(self._sentence_loss(model, x) for x in outputs[:scored])
        if "model" in on:
            supplied = 0.8 * (0.5 if training else 1) * model.get_losses(outputs[0], None)["own"]
            loss, log["loss_own"] = loss + supplied, supplied / size
        for term, key, values, unit in [
            ("r3f", "symm_kl", between, 1 / scale),
            ("rdrop", "rdrop_kl_loss", between, 2 * math.log(2)),
            ("distill", "distill_kl", taught, scored * math.log(2)),
        ]:
            if term in on:
                log[key] = values[kept].sum() / unit / size
        return loss, size, {key: float(value.detach()) for key, value in log.items()}

    def check(self, training=True, ratio=0):
        (loss, size, output), (expected, expected_size, log) = (
            self.ours(training),
            self.plain(training, ratio),
        )
        assert size == expected_size
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        ours, theirs = flat_gradient(loss, self.model), flat_gradient(expected, self.exact)
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
        shown = logged(self.criterion, output)
        optional = {"ppl"} if self.likelihood == "classes" else {"accuracy"} - {*shown}
        log = {key: value for key, value in log.items() if key not in optional}
        assert {key: shown.get(key) for key in log} == pytest.approx(log, rel=1e-3, abs=6e-4)
        assert {"symm_kl", "rdrop_kl_loss", "distill_kl", "loss_own"} & {*shown} <= {*log}


def cast(inputs, dtype):
    return {
        k: x.to(dtype) if x is not None and x.is_floating_point() else x for k, x in inputs.items()
    }


def flat_gradient(loss, model):
    found = gradients(loss, model)
    parts = (found.get(name, 0 * weight.detach()) for name, weight in model.named_parameters())
    return torch.cat([part.flatten().double() for part in parts])


@pytest.mark.parametrize("terms", SUBSETS)
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.sampled("smoothed|-none|r3f,rdrop,distill,model")
def test_fused_and_on_the_logits_path(prepared, likelihood, terms, caplog):
    case = Case(prepared, likelihood, terms)
    case.check()
    case.check(training=False)
    assert "logits path" not in caplog.text and "ignores" not in caplog.text
    case.unfuse()
    case.check()
    assert ("logits path" in caplog.text) == (likelihood in TOKEN_LEVEL)


@pytest.mark.skipif(not INTERPRETED, reason="the models are on the CPU")
@pytest.mark.parametrize("terms", SUBSETS)
@pytest.mark.parametrize("likelihood", list(LIKELIHOODS)[:-1])
@pytest.mark.sampled("(smoothed|masked|classes)-r3f,rdrop,distill,model")
def test_through_the_kernels(prepared, likelihood, terms):
    Case(prepared, likelihood, terms, "--loss-backend triton").check()


@pytest.mark.sampled(f"smoothed|{EVERY_TERM}]|none")
@pytest.mark.parametrize("terms", SUBSETS)
@pytest.mark.parametrize("likelihood", TOKEN_LEVEL)
def test_with_drop_worst(prepared, likelihood, terms):
    case = Case(prepared, likelihood, terms, "--drop-worst-ratio 0.3")
    case.check(ratio=0.3)
    case.unfuse()
    case.check(ratio=0.3)


@pytest.mark.sampled(f"smoothed|{EVERY_TERM}]")
@pytest.mark.parametrize("terms", SUBSETS)
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_fp16_is_as_close_as_the_plain_formula_in_fp16(prepared, likelihood, terms):
    case = Case(prepared, likelihood, terms, dtype=torch.float16)
    half = case.half
    runs = (
        (case.ours()[0], case.model),
        (case.plain(model=half)[0], half),
        (case.plain()[0], case.exact),
    )
    assert runs[0][0].dtype == torch.float32
    for ours, naive, exact in zip(*((x.detach(), flat_gradient(x, model)) for x, model in runs)):
        # The two round other things, so neither's error bounds the other's closely.
        budget = 2 * (naive - exact).norm() + ALLOWANCE[torch.float16][1] * exact.norm()
        assert (ours - exact).norm() <= budget < 0.05 * exact.norm()
