"""What a cluster does to a run. Each is for a command's `prelude`."""

import os
import resource
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import torch

OUT_OF_MEMORY = torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
SAVE_POINTS = ("writing", "copying", "renaming")


def _is_rank(rank):
    return rank is None or int(os.environ.get("RANK", 0)) == rank


def fail_in_model(error, call, *, rank=1, training=True, backward=False):
    """At the end of the outermost fairseq model's `call`-th pass, or in its backward pass."""
    from fairseq.models import BaseFairseqModel

    calls = iter(range(1, 10**6))

    def fail(*_):
        raise error

    def after_forward(module, _, output):
        outermost = isinstance(module, BaseFairseqModel) and not isinstance(output, torch.Tensor)
        if outermost and module.training == training and next(calls) == call:
            if not backward:
                fail()
            next(module.parameters()).register_hook(lambda _: once.pop()() if once else None)

    once = [fail]
    if _is_rank(rank):
        torch.nn.modules.module.register_module_forward_hook(after_forward)


def fail_in_loader(rank=1):
    from fairseq.data import LanguagePairDataset

    collate, calls = LanguagePairDataset.collater, iter(range(10**6))

    def collater(*args, **kwargs):
        if next(calls) == 3:
            raise IndexError("a corrupt sentence")
        return collate(*args, **kwargs)

    if _is_rank(rank):
        LanguagePairDataset.collater = collater


def _die(path=None):
    if path is not None:
        os.truncate(path, os.path.getsize(path) // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def kill_in_save(point):
    """Let one save through, and die in the next, when a file is half written or not yet renamed."""
    save, copy, replace, saves = torch.save, shutil.copyfile, os.replace, []

    def saving(state, file, *args, **kwargs):
        save(state, file, *args, **kwargs)
        if hasattr(file, "name"):
            saves.append(file.name)
            if point == "writing" and len(saves) == 2:
                file.flush()
                _die(file.name)

    def is_due(wanted, path):
        return point == wanted and len(saves) == 2 and "checkpoint_last" in Path(path).name

    def copying(source, destination):
        copy(source, destination)
        return _die(destination) if is_due("copying", destination) else destination

    def replacing(source, destination):
        return _die() if is_due("renaming", destination) else replace(source, destination)

    torch.save, shutil.copyfile, os.replace = saving, copying, replacing


def save_slowly():
    save = torch.save

    def saving(state, file, *args, **kwargs):
        time.sleep(3 * hasattr(file, "name"))
        save(state, file, *args, **kwargs)

    torch.save = saving


def fill_disk(*, recover=False):
    """From the first save on, the system refuses to let a checkpoint grow past 2 KB."""
    save, (_, most) = torch.save, resource.getrlimit(resource.RLIMIT_FSIZE)
    attempts = []

    def saving(state, file, *args, **kwargs):
        if hasattr(file, "name") and not (recover and attempts):
            attempts.append(file.name)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2048, most))
        try:
            return save(state, file, *args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

    torch.save = saving


def stand_in_for_cuda():
    """What fairscale's FSDP asks of CUDA: a device, and streams, which here never wait."""
    from contextlib import nullcontext
    from types import SimpleNamespace

    from fairscale.internal import reduce_scatter_bucketer
    from fairscale.nn.data_parallel import fully_sharded_data_parallel as fsdp

    from fairseq_ext.compat.imports import Overlay

    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    cuda = Overlay(
        torch.cuda,
        is_available=lambda: True,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=lambda _: nullcontext(),
        synchronize=lambda: None,
    )
    fsdp.torch = Overlay(torch, cuda=cuda)
    fsdp._get_default_cuda_device = lambda _: torch.device("cpu")
    # As with ENABLE_NCCL_BASE_COLLECTIVES=0: gloo refuses the shapes that those are given.
    fsdp.enable_nccl_base_collectives = reduce_scatter_bucketer.enable_nccl_base_collectives = False
    torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.cpu = torch.Tensor.clone  # FSDP counts on a copy, and reuses the source
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor


def amp_on_cpu():
    """torch's own autocast and scaler, for the CPU. fairseq asks for CUDA's, which would be off."""
    torch.cuda.amp.autocast = lambda enabled: torch.autocast("cpu", torch.float16, enabled)
    torch.cuda.amp.GradScaler = lambda **options: torch.amp.GradScaler("cpu", **options)


def misfortunes(plan):
    """`plan` has `(rank, update, call, kind)`, where `call` counts that update's micro-batches.

    The kinds are "forward" and "backward", which run out of memory, and "overflow", of the gradient
    of the source's embeddings alone.
    """
    from fairseq.tasks import FairseqTask

    step, calls, due = FairseqTask.train_step, Counter(), []

    def spoil(gradient):
        kind = due.pop() if due else None
        if kind == "backward":
            raise OUT_OF_MEMORY
        return gradient + torch.inf if kind else None

    def watch(module, _, output):
        if isinstance(module, torch.nn.Embedding) and output.requires_grad and due and not hooked:
            hooked.append(output.register_hook(spoil))

    def train_step(task, *args, update_num, **options):
        place = (int(os.environ.get("RANK", 0)), update_num, calls[update_num])
        due[:], hooked[:] = [kind for *where, kind in plan if tuple(where) == place], []
        calls[update_num] += 1
        if due == ["forward"]:
            raise OUT_OF_MEMORY
        return step(task, *args, update_num=update_num, **options)

    hooked = []
    FairseqTask.train_step = train_step
    torch.nn.modules.module.register_module_forward_hook(watch)
