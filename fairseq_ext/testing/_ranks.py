"""One update by real processes on gloo, each of which runs `main`."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from ._job import Job, Outcome
from ._rules import differences

_SHARES = (slice(2), slice(2, None))
_SECONDS = 300


def _modules(job: Job) -> list[str]:
    names = [type(part).__module__ for part in (job.task, job.model, *job.criterion().modules())]
    if "__main__" in names:
        raise ValueError(
            "ranks=2 starts new processes, which cannot import a class or a term from the "
            "script that is running; move it into a module"
        )
    return names


def _run_ranks(job: Job, folder: Path) -> list[Outcome] | str:
    """Each rank's outcome, or why there is none."""
    settings = {"job": [job.data, job.flags, job.num_updates], "modules": _modules(job)}
    (folder / "job.json").write_text(json.dumps(settings))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    start = f"from {__name__} import main; main()"
    with (folder / "log").open("w") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", start, str(folder), str(rank)],
                env=environment,
                stdout=log,
                stderr=log,
            )
            for rank in range(len(_SHARES))
        ]
    try:
        deadline = time.monotonic() + _SECONDS
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.monotonic() > deadline:
                return f"the ranks were still waiting for each other after {_SECONDS} s"
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    if any(codes):
        return "a rank failed:\n" + (folder / "log").read_text(errors="replace")[-2000:]
    saved = (torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(len(_SHARES)))
    return [Outcome(*parts) for parts in saved]


def differences_on_ranks(job: Job, tolerance: float) -> Iterator[str]:
    with TemporaryDirectory() as folder:
        ranks = _run_ranks(job, Path(folder))
    if isinstance(ranks, str):
        yield ranks
        return
    # A loss that gathers other ranks' rows equals the whole batch, and not its parts in turn.
    in_turn, whole = job.update([*map(job.batch, _SHARES)]), job.update([job.batch()])
    for rank, outcome in enumerate(ranks):
        if next(differences(outcome, whole, tolerance), None):
            yield from (f"on rank {rank}, {x}" for x in differences(outcome, in_turn, tolerance))


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    settings = json.loads((folder / "job.json").read_text())
    for module in settings["modules"]:
        importlib.import_module(module)
    job, store = Job(*settings["job"]), (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=_SECONDS), len(_SHARES), rank)
    job.cfg.distributed_training.distributed_world_size = len(_SHARES)
    job.cfg.distributed_training.distributed_rank = rank
    torch.save(list(job.update([job.batch(_SHARES[rank])])), folder / f"{rank}.pt")
    dist.destroy_process_group()
