"""Real processes, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing import connection, forkserver
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pytest
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
_SLOW = ["torch", "torch._dynamo", "fairseq_cli.train", "pytest", "tests.support.warm"]
CONTEXT.set_forkserver_preload(_SLOW)
# Importing us is a third of a tiny run. Stock's runs must not see us, so they have another server.
_WITH_US = forkserver.ForkServer()
_WITH_US.set_forkserver_preload([*_SLOW, "fairseq_ext"])
# Set by `make test-fast`.
skip_commands = False


class Outcome(NamedTuple):
    code: int
    output: str
    value: Any


def _child(function, args, environment, stem):
    os.environ.update(environment)
    # Inherited, "forkserver" would make each data loader import everything again.
    multiprocessing.set_start_method("fork", force=True)
    os.chdir(Path(stem).parent)
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        Path(f"{stem}.value").write_bytes(pickle.dumps(function(*args)))
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def rendezvous():
    """Held by the parent, as under torchrun: a rank that found none would sleep before retrying."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def skip_if_fast():
    if skip_commands:
        pytest.skip("starts a command")


def launch(function, *args, ranks=1, env=None, timeout=240, die_together=False, with_us=False):
    """Call `function` in `ranks` processes that have the variables that torchrun would set.

    With `die_together` the first to end takes the others along, as when a job is pre-empted.
    With `with_us` they have imported fairseq_ext already.
    """
    skip_if_fast()
    store = rendezvous()
    connect = (_WITH_US if with_us else forkserver).connect_to_new_process
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store.port,
        "WORLD_SIZE": ranks,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    with tempfile.TemporaryDirectory() as folder:
        stems, processes = [f"{folder}/{rank}" for rank in range(ranks)], []
        for rank, stem in enumerate(stems):
            variables = {**(env or {}), **({**shared, "RANK": rank} if ranks > 1 else {})}
            variables = {name: str(value) for name, value in variables.items()}
            processes.append(CONTEXT.Process(target=_child, args=(function, args, variables, stem)))
            with patch.object(forkserver, "connect_to_new_process", connect):
                processes[-1].start()
        deadline, outcomes = time.monotonic() + timeout, []
        if die_together:
            connection.wait([process.sentinel for process in processes], timeout)
            for process in processes:
                process.kill()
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
    failed = [outcome.output[-2500:] for outcome in outcomes if outcome.code]
    assert not failed, "\n=====\n".join(failed)
