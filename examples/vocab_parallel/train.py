"""A small language model whose output layer is sharded over a mesh. Start it with torchrun."""

from __future__ import annotations

import argparse
import os
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from fairseq_ext.files.text import TextFile
from fairseq_ext.functional import VocabParallelCrossEntropy

DIM, BATCH, LENGTH, MAX_WORDS = 64, 24, 32, 20_000


def read_tokens(path: Path | None) -> tuple[Tensor, int]:
    """The text as ids, 0 for a rare word, and the number of ids."""
    text = "".join(TextFile(path) if path else topics.values())
    words = re.findall(r"\w+|\S", text.lower())
    if len(words) <= LENGTH:
        raise SystemExit(f"error: {path} has {len(words)} words; more than {LENGTH} are needed")
    ids = {word: i for i, (word, _) in enumerate(Counter(words).most_common(MAX_WORDS), 1)}
    return torch.tensor([ids.get(word, 0) for word in words]), len(ids) + 1


class LanguageModel(nn.Module):
    def __init__(self, vocab_size: int, mesh: Any) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(vocab_size, DIM), nn.GRU(DIM, DIM, batch_first=True))
        weight = torch.randn(vocab_size, DIM) * DIM**-0.5
        self.head = nn.Parameter(distribute_tensor(weight, mesh["vocab"], [Shard(0)]))
        self.loss = VocabParallelCrossEntropy(mesh, "vocab", label_smoothing=0.1)

    def forward(self, tokens: Tensor) -> Any:
        return self.loss(self.body(tokens[:, :-1])[0], tokens[:, 1:], self.head)


def restore(folder: Path, model: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    """Load the latest complete checkpoint, however it was sharded, and return its step."""
    # The metadata is written last, so a checkpoint that has it is whole.
    step = max((int(path.parent.name[5:]) for path in folder.glob("step-*/.metadata")), default=0)
    if step:
        weights, moments = get_state_dict(model, optimiser)
        dcp.load({"model": weights, "optimiser": moments}, checkpoint_id=folder / f"step-{step}")
        set_state_dict(model, optimiser, model_state_dict=weights, optim_state_dict=moments)
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save-dir", type=Path, required=True)
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-ranks", type=int, default=1, help="the rest split the vocabulary")
    args = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    if not 0 < args.batch_ranks <= min(ranks, BATCH) or ranks % args.batch_ranks:
        parser.error("start this with torchrun, on a multiple of --batch-ranks processes")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = (args.batch_ranks, ranks // args.batch_ranks)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("batch", "vocab"))
    tokens, vocab_size = read_tokens(args.text)
    torch.manual_seed(0)
    model = LanguageModel(vocab_size, mesh).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2, foreach=False)
    for step in range(restore(args.save_dir, model, optimiser) + 1, args.steps + 1):
        # The batch depends on the step alone, so any layout trains the same model.
        starts = torch.randint(
            len(tokens) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step)
        )
        own = starts.tensor_split(args.batch_ranks)[mesh.get_local_rank("batch")]
        result = model(tokens[own + torch.arange(LENGTH + 1)].to(device))
        optimiser.zero_grad()
        result.loss.backward()
        for parameter in model.body.parameters():  # the head's gradient is summed already
            dist.all_reduce(parameter.grad, group=mesh.get_group("batch"))
        optimiser.step()
        if dist.get_rank() == 0 and (step % 10 == 0 or step == args.steps):
            print(
                f"step {step} | loss {result.loss:.4f} | accuracy "
                f"{result.correct / result.count:.3f}"
            )
        if step % 100 == 0 or step == args.steps:
            weights, moments = get_state_dict(model, optimiser)
            dcp.save(
                {"model": weights, "optimiser": moments},
                checkpoint_id=args.save_dir / f"step-{step}",
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
