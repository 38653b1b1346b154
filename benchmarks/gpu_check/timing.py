"""The heads' time and memory beside their peers, and a sweep of what the kernels leave to tune."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from torch import Tensor

from benchmarks.contenders import HEADS, Loss, Problem, step_of
from benchmarks.gpu_check.report import Report
from benchmarks.harness import Result, Step, compare
from benchmarks.report import OURS, ratio_table
from fairseq_ext.functional._triton import launchers

# Lanes, each of which loads 16 bytes, and warps.
LAUNCH_SHAPES = ((256, 4), (512, 4), (256, 8), (512, 8), (1024, 8), (1024, 16))


@dataclass
class Race:
    """Times contenders in turns. One that cannot run is left out, with the reason."""

    report: Report
    device: str
    rounds: int

    def run(self, title: str, steps: Mapping[str, Step]) -> dict[str, Result]:
        self.report.write(f"### {title}")
        ready, results = {}, {}
        for name, step in steps.items():
            with self.report.attempt(f"{name}, in {title}", required=name == OURS):
                step()
                ready[name] = step
        if OURS in ready:
            with self.report.attempt(title, required=False):
                results = compare(ready, self.rounds, self.device)
                self.report.write(ratio_table([results], "Milliseconds"))
        return results

    def head(self, name: str, problem: Problem) -> None:
        plain, fused, make_inputs = HEADS[name]
        losses: dict[str, Loss] = {
            OURS: fused,
            f"{OURS}, PyTorch back end": partial(fused, backend="torch"),
            "stock" if name == "cross-entropy" else "plain formula": plain,
        }
        self._losses(f"{name}, {problem}", losses, make_inputs(problem))

    def peers(self, problem: Problem, peers: Mapping[str, Loss]) -> None:
        losses = {OURS: HEADS["cross-entropy"][1], **peers}
        self._losses(f"Other fused heads, {problem}", losses, problem.inputs())

    def launch_shapes(self, name: str, problem: Problem, shapes: Sequence[tuple[int, int]]) -> None:
        _, fused, make_inputs = HEADS[name]
        step = step_of(partial(fused, backend="triton"), make_inputs(problem))
        steps: dict[str, Step] = {OURS: step}
        for lanes, warps in shapes:
            if (lanes, warps) != (launchers._LANES, launchers._WARPS):
                reshaped = patch.multiple(launchers, _LANES=lanes, _WARPS=warps)
                steps[f"{lanes} lanes, {warps} warps"] = reshaped(step)
        self._best(self.run(f"Launch shapes: {name}, {problem}", steps))

    def tile_sizes(self, name: str, problem: Problem) -> None:
        _, fused, make_inputs = HEADS[name]
        heights = [problem.tokens // tiles for tiles in (1, 2, 4, 8)]
        losses: dict[str, Loss] = {OURS: fused}
        losses.update({f"{n} rows": partial(fused, tile_rows=n) for n in heights})
        self._best(self._losses(f"Tile sizes: {name}, {problem}", losses, make_inputs(problem)))

    def _losses(
        self, title: str, losses: Mapping[str, Loss], inputs: Sequence[Tensor]
    ) -> dict[str, Result]:
        return self.run(title, {name: step_of(loss, inputs) for name, loss in losses.items()})

    def _best(self, results: Mapping[str, Result]) -> None:
        if results:
            best = min(results, key=lambda name: results[name].seconds)
            gain = f"{best}, {results[OURS].seconds / results[best].seconds:.2f} times the default"
            self.report.write(f"Fastest: {'the default' if best == OURS else gain}.")
