"""Where in a run a criterion is being called, and the noise that depends on that alone."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from fairseq.distributed import utils as distributed_utils

from ...functional import check_choice, check_range


def data_parallel_group() -> dist.ProcessGroup | None:
    distributed = dist.is_available() and dist.is_initialized()
    return distributed_utils.get_data_parallel_group() if distributed else None


@dataclass
class Step:
    """What fairseq's trainer knows about the current batch. Read it; the trainer's side fills it.

    Attributes:
        num_updates: how many updates have finished.
        micro_batch: this rank's place in the update under --update-freq, from 0.
        is_dummy_batch: whether this rank has run out of batches. Its loss will count for nothing,
            but it must still take part in any communication.
        sub_model: the name of the model within the whole, such as `models.de-en`; else empty.
    """

    num_updates: int = 0
    micro_batch: int = 0
    is_dummy_batch: bool = False
    sub_model: str = ""
    _seed: int | None = field(default=None, repr=False)
    # A multilingual task calls the criterion once per language pair of a micro-batch.
    _call: int = field(default=0, repr=False)

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks that hold different batches, or None in a single process."""
        return data_parallel_group()

    def generator(self, device: torch.device | str = "cpu") -> torch.Generator:
        """A new generator, whose numbers depend on --seed and the batch's place in the run alone.

        Batches are numbered in the order that one process with --update-freq would meet them, so
        the number of ranks makes no difference.
        """
        group = self.group
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        seed = torch.initial_seed() if self._seed is None else self._seed + self.num_updates
        entropy = [seed % 2**64, self.num_updates, self.micro_batch * ranks + rank]
        state = np.random.SeedSequence(entropy, spawn_key=(self._call,)).generate_state(1)
        return torch.Generator(device).manual_seed(int(state[0]))


@dataclass(frozen=True)
class Noise:
    """R3F's noise for the current batch of `step`, to give to `twin_heads` or `twin_outputs`.

    It leaves dropout's generator alone, and is the same whenever this batch asks.

    Attributes:
        eps: the standard deviation if `kind` is "normal", or the bound if it is "uniform".
        relative: whether `eps` is a share of the root mean square of each token's embedding, of
            each frame or of each clip's samples. Half precision then never rounds the noise away.
    """

    step: Step
    eps: float
    kind: str = "normal"
    relative: bool = False

    def __post_init__(self) -> None:
        check_range("eps", self.eps)
        check_choice("kind", self.kind, ("normal", "uniform"))

    def __call__(self, like: torch.Tensor) -> torch.Tensor:
        generator = self.step.generator(like.device)
        noise = torch.empty(like.shape, dtype=torch.float32, device=like.device)
        if self.kind == "normal":
            noise.normal_(generator=generator)
        else:
            noise.uniform_(-1, 1, generator=generator)
        if self.relative:
            # Zeros are a clip's padding.
            norm = torch.linalg.vector_norm(
                like.detach(),
                dim=-1,
                keepdim=True,
                dtype=torch.promote_types(like.dtype, torch.float32),
            )
            noise *= norm * (like != 0).sum(-1, keepdim=True).clamp(min=1).rsqrt()
        return noise.mul_(self.eps).to(like.dtype)
