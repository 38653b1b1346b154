"""Real processes, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "fairseq_cli.train", "pytest", "tests.support.warm"]
)


class Outcome(NamedTuple):
    code: int
    output: str
    value: Any


def _child(function, args, environment, stem):
    os.environ.update(environment)
    os.chdir(Path(stem).parent)
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        Path(f"{stem}.value").write_bytes(pickle.dumps(function(*args)))
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(function, *args, ranks=1, env=None, timeout=240):
    """Call `function` in `ranks` processes that have the variables that torchrun would set."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), "WORLD_SIZE": ranks}
    with tempfile.TemporaryDirectory() as folder:
        stems, processes = [f"{folder}/{rank}" for rank in range(ranks)], []
        for rank, stem in enumerate(stems):
            variables = {**(env or {}), **({**shared, "RANK": rank} if ranks > 1 else {})}
            variables = {name: str(value) for name, value in variables.items()}
            processes.append(CONTEXT.Process(target=_child, args=(function, args, variables, stem)))
            processes[-1].start()
        deadline, outcomes = time.monotonic() + timeout, []
        for process, stem in zip(processes, stems):
            process.join(max(0, deadline - time.monotonic()))
            hung = process.is_alive()
            process.kill()
            process.join()
            value = Path(f"{stem}.value")
            outcomes.append(
                Outcome(
                    process.exitcode,
                    Path(f"{stem}.log").read_text() + ("\nHUNG" if hung else ""),
                    pickle.loads(value.read_bytes()) if value.exists() else None,
                )
            )
        return outcomes


def assert_success(outcomes):
    failed = [outcome.output[-4000:] for outcome in outcomes if outcome.code]
    assert not failed, "\n=====\n".join(failed)


def _in_group(function, args):
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    value = function(*args)
    dist.barrier()
    dist.destroy_process_group()
    return value


def on_ranks(ranks, function, *args):
    """Each rank's result of `function`, run in a gloo group."""
    outcomes = launch(_in_group, function, args, ranks=ranks)
    assert_success(outcomes)
    return [outcome.value for outcome in outcomes]
