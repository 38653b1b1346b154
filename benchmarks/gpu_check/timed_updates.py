"""Times one recipe's updates under each contender, and prints a line of JSON for each."""

from __future__ import annotations

import gc
import json
import sys
import time
from contextlib import suppress
from statistics import fmean

import torch

import _fairseq_ext_hook  # noqa: F401
from benchmarks.recipes import RECIPES, Recipe
from benchmarks.updates import Skipped, Updates

# How many updates are timed together, by --update-freq.
TIMED = {1: 12, 8: 2}


def contenders(recipe: Recipe, has_apex: bool) -> dict[str, str]:
    plain = "adam --use-old-adam"
    return {
        "stock, `adam`": recipe.flags(False, plain),
        "fused, `fused_adam`": recipe.flags(True, "fused_adam"),
        **({"stock, apex's `adam`": recipe.flags(False, "adam")} if has_apex else {}),
        "stock, `fused_adam`": recipe.flags(False, "fused_adam"),
        "fused, `adam`": recipe.flags(True, plain),
    }


def _now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds(updates: Updates, update_freq: int, device: str) -> float:
    """An overflow starts the stretch again. fairseq gives up if the loss scale gets too low."""
    while True:
        with suppress(Skipped):
            updates(update_freq)
            started = _now(device)
            for _ in range(TIMED[update_freq]):
                updates(update_freq)
            return (_now(device) - started) / TIMED[update_freq]


def _measure(flags: str, device: str) -> dict[str, object]:
    on_gpu = device == "cuda"
    before = torch.cuda.memory_allocated() if on_gpu else 0
    updates = Updates(flags, "--data-buffer-size 0", device=device)
    losses: list[float] = []
    while len(losses) < 4:
        with suppress(Skipped):
            log = updates()
            losses.append(float(log.get("nll_loss", log["loss"])))
    # The trainer starts the peak afresh after each update, so it is read there.
    peaks, reset = [before], torch.cuda.reset_peak_memory_stats

    def read_and_reset() -> None:
        peaks.append(torch.cuda.max_memory_allocated())
        reset()

    vars(torch.cuda)["reset_peak_memory_stats"] = read_and_reset
    one, peak = _seconds(updates, 1, device), max(peaks) - before
    vars(torch.cuda)["reset_peak_memory_stats"] = reset
    return {"loss": fmean(losses), "seconds": [one, _seconds(updates, 8, device)], "peak": peak}


def main(name: str, device: str) -> None:
    from fairseq.optim.fused_adam import get_fused_adam_class

    recipe, rehearsal = RECIPES[name], ""
    if device == "cpu":
        recipe, rehearsal = recipe.tiny().shallow(), " --cpu --dropout 0 --attention-dropout 0"
    has_apex = device == "cuda" and get_fused_adam_class() is not None
    for label, flags in contenders(recipe, has_apex).items():
        try:
            result = _measure(flags + rehearsal, device)
        except torch.cuda.OutOfMemoryError:
            result = {}
        print(f"timed: {json.dumps([label, result])}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
