"""Repairs that only fairseq's main branch needs."""

from __future__ import annotations

import os
from functools import wraps
from types import ModuleType
from typing import Any

from .changes import mends
from .imports import source_has


def keep_last_batch(module: ModuleType) -> bool:
    """A last batch is dropped unless its size is a multiple of --required-batch-size-multiple."""
    batch_by_size = module.batch_by_size
    if not source_has(batch_by_size, "b = b[:-1]"):
        return False

    @wraps(batch_by_size)
    def batch_all(indices: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(indices, module.np.ndarray):
            indices = module.np.fromiter(indices, dtype="int64")
        if not len(indices):
            return []
        batches = batch_by_size(indices, *args, **options)
        # The batches are consecutive runs of the indices.
        rest = indices[sum(map(len, batches)) :]
        return [*batches, rest] if len(rest) and mends("last-batch") else batches

    vars(module)["batch_by_size"] = batch_all
    return True


def obey_torchrun(module: ModuleType) -> bool:
    """With one GPU or none on its machine, each of torchrun's ranks would train alone."""
    infer = module.infer_init_method
    if not source_has(infer, "if cfg.distributed_world_size == 1:"):
        return False

    @wraps(infer)
    def infer_init_method(cfg: Any, *args: Any, **options: Any) -> None:
        launched = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"} <= os.environ.keys()
        ranks = int(os.environ["WORLD_SIZE"]) if launched else 1
        if ranks > 1 and cfg.distributed_init_method is None and not cfg.tpu:
            if cfg.distributed_world_size == 1:
                mends("torchrun-variables")
            cfg.distributed_world_size = ranks
            # fairseq's own code would divide by the number of GPUs.
            if not module.torch.cuda.device_count():
                cfg.distributed_init_method, cfg.distributed_no_spawn = "env://", True
                cfg.distributed_rank = int(os.environ["RANK"])
        infer(cfg, *args, **options)

    vars(module)["infer_init_method"] = infer_init_method
    return True


def build_hubert_ctc(module: ModuleType) -> bool:
    """Its encoder reads `autoregressive`, which only the config of `hubert_seq2seq` has."""
    build = module.HubertCtc.build_model.__func__
    if not source_has(module.HubertEncoder, "cfg.autoregressive"):
        return False

    @wraps(build)
    def build_model(cls: type, cfg: Any, task: Any) -> Any:
        from omegaconf import OmegaConf, open_dict

        if OmegaConf.is_config(cfg) and "autoregressive" not in cfg:
            with open_dict(cfg):
                cfg.autoregressive = False
        return build(cls, cfg, task)

    module.HubertCtc.build_model = classmethod(build_model)
    return True
