"""R3F's flags and noise, for generation and classification alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq.dataclass import FairseqDataclass
from torch import Tensor

from ..adapters.trainer import rank_and_world_size
from ._flags import choice, flag, within


@dataclass
class NoiseConfig(FairseqDataclass):
    eps: float = flag(1e-5, "the noise's standard deviation, or its bound if uniform", within())
    r3f_lambda: float = flag(1.0, "weight of the KL term; 0 skips the noised pass", within())
    noise_type: str = choice(("normal", "uniform"), "the noise's distribution")


def noise_source(cfg: Any, update: int, micro_batch: int) -> Callable[[Tensor], Tensor]:
    """Noise that differs between batches, leaves dropout's generator alone, and repeats on resume.

    Batches are numbered in the order that one process with --update-freq would meet them, so the
    noise does not depend on the number of ranks either.
    """
    rank, world_size = rank_and_world_size()
    # The trainer seeds torch from --seed before every update.
    entropy = [torch.initial_seed(), update, micro_batch * world_size + rank]
    seed = int(np.random.SeedSequence(entropy).spawn(1)[0].generate_state(1)[0])

    def draw(like: Tensor) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(seed)
        noise = torch.empty(like.shape, dtype=torch.float32, device=like.device)
        if cfg.noise_type == "normal":
            noise.normal_(generator=generator)
        else:
            noise.uniform_(-1, 1, generator=generator)
        return noise.mul_(cfg.eps).to(like.dtype)

    return draw
