"""Gloo groups of real processes that stay up between tests."""

import traceback
from datetime import timedelta

import torch.distributed as dist

from tests.support.processes import CONTEXT, rendezvous

_pools = {}


def _serve(rank, ranks, port, pipe):
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    while True:
        function, args = pipe.recv()
        try:
            value = function(*args)
            dist.barrier()
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send((traceback.format_exc(), None))
            return
        pipe.send((None, value))


class _Pool:
    def __init__(self, ranks):
        self.store, self.pipes, self.processes = rendezvous(), [], []
        for rank in range(ranks):
            ours, theirs = CONTEXT.Pipe()
            arguments = (rank, ranks, self.store.port, theirs)
            self.processes.append(CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)


def on_ranks(ranks, function, *args):
    """Each rank's result of `function`, run in a gloo group. It must leave no state behind."""
    # After a failure the ranks may be in different collectives, so the pool is not put back.
    pool = _pools.pop(ranks, None) or _Pool(ranks)
    for pipe in pool.pipes:
        pipe.send((function, args))
    errors, values = zip(*(p.recv() if p.poll(120) else ("HUNG", None) for p in pool.pipes))
    if any(errors):
        for process in pool.processes:
            process.kill()
        raise AssertionError("\n=====\n".join(filter(None, errors)))
    _pools[ranks] = pool
    return list(values)
