"""Holding a criterion to each rule, and saying which it broke."""

from __future__ import annotations

import logging
import os
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from fairseq import utils

from ..adapters.trainer import TrainerHooks
from ._job import MODELS, Job, write_text
from ._ranks import differences_on_ranks
from ._rules import Reference, Rules

# The rule, and what usually breaks it. One that fails would often fail those after it too.
RULES = {
    "sample": (
        "the criterion must leave its sample unchanged",
        "an in-place operation on the target, or a key that is added or popped; copy it first",
    ),
    "learns": (
        "the loss must be finite, have a sample_size above 0, and give the model a gradient",
        "a logarithm of 0, a sample_size that counts nothing, or a loss that is detached, as the "
        "nll and kl of a linear_* result are",
    ),
    "fused": (
        "the loss must not depend on whether the head is fused",
        "using head.features or head.weight directly, or leaving out bias=head.bias. Unfused, "
        "they are the model's own scores; give all three to a linear_* loss",
    ),
    "padding": (
        "padding must change nothing",
        "scoring padded positions, or counting them in sample_size; give "
        "ignore_index=self.padding_idx",
    ),
    "split": (
        "how a batch is split must change nothing",
        'returning a mean where fairseq needs a sum (give reduction="sum"), or a statistic that is '
        "a mean of means. Noise, sampling, drop-worst and a term on the batch that compares "
        "sentences break this rule by design",
    ),
    "reference": (
        "the loss and its gradients must equal the reference's",
        "a term that is detached or made under no_grad, if only a gradient differs, as the nll and "
        "kl of a linear_* result are; else another formula, or a reference that is no sum",
    ),
    "dummy": (
        "a dummy batch must add nothing",
        "state that is updated although self.step.is_dummy_batch, or a loss that is not finite",
    ),
    "ranks": (
        "two ranks must make the update that one process makes",
        "a collective that not every rank starts, or a loss scaled by the number of ranks",
    ),
}


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """On the caller's random streams, log and trainer."""
    with ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(setattr, TrainerHooks, "latest", vars(TrainerHooks)["latest"])
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.enable_grad())
        yield


def check_criterion(
    name: str,
    flags: str = "",
    *,
    reference: Reference | None = None,
    model: str | None = None,
    data: str | os.PathLike | None = None,
    user_dir: str | os.PathLike | None = None,
    skip: Collection[str] = (),
    ranks: int = 1,
    num_updates: int = 1_000_000,
    tolerance: float = 1e-4,
) -> None:
    """Raise an `AssertionError` that names the rule if a criterion breaks one, on tiny real models.

    It runs on the CPU in fp32, on five sentences, with dropout off.

    Args:
        name: as for `--criterion`.
        flags: the criterion's, and any others, as on fairseq's command line.
        reference: `reference(model, sample)` gives the summed training loss, in plain PyTorch.
        model: the flags of a model and its task. By default, a transformer and then an LSTM.
        data: a data folder. By default, generated text for translation or a language model.
        user_dir: the package that registers the criterion, unless it is imported already.
        skip: the rules to leave out: sample, learns, fused, padding, split, reference, dummy.
        ranks: with 2, real processes must also agree with one. They take some seconds to start.
        num_updates: the place in the run. By default, any ramp or warm-up has ended.
        tolerance: for a gradient, as a share of the largest.
    """
    skip = [skip] if isinstance(skip, str) else skip
    if rule := next((x for x in skip if x not in RULES), None):
        raise ValueError(f"skip names {rule!r}, which is no rule; choose from {', '.join(RULES)}")
    if ranks not in (1, 2):
        raise ValueError(f"ranks must be 1 or 2, got {ranks}")
    utils.import_user_module(Namespace(user_dir=user_dir and os.fspath(user_dir)))
    with _leaving_no_trace(), TemporaryDirectory() as folder:
        source = os.fspath(data or write_text(Path(folder)))
        for own in [model] if model else MODELS:
            raw = "" if data else "--dataset-impl raw"
            job = Job(source, f"{raw} {own} --criterion {name} {flags}", num_updates)
            rules = Rules(job, reference, tolerance)
            for rule, (demand, cause) in RULES.items():
                one_rank = ranks == 1 or own in MODELS[1:]
                if rule in skip or (rule == "ranks" and one_rank):
                    continue
                found = (
                    differences_on_ranks(job, tolerance)
                    if rule == "ranks"
                    else getattr(rules, rule)()
                )
                if difference := next(found, None):
                    raise AssertionError(
                        f"{name} breaks the rule {rule!r} on {type(job.model).__name__}: {demand}, "
                        f"but {difference}.\nThe usual cause: {cause}.\nIf the rule does not "
                        f"apply, give skip=[{rule!r}]."
                    )
