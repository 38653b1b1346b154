"""What the kernels need beyond the parity tests, which run on every back end."""

import math

import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu_check import parity
from fairseq_ext.functional import VocabShard, cross_entropy, linear_two_view_loss
from fairseq_ext.functional._divergence import head_two_view_loss
from fairseq_ext.functional._head import Head
from fairseq_ext.functional._token_loss import Options
from tests.support.pool import on_ranks
from tests.support.references import DEVICES, problem, value_and_gradients

triton = pytest.importorskip("triton")
DEVICE = DEVICES[-1]


def assert_backends_agree(loss, inputs):
    torch_result, triton_result = (
        value_and_gradients(lambda *x, backend=backend: loss(backend, *x), inputs, torch.float32)
        for backend in ("torch", "triton")
    )
    torch.testing.assert_close(triton_result, torch_result, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("vocab", [1, 4096, 9001])
@pytest.mark.parametrize("scored", [0, 1, 2])
def test_any_vocabulary_size(vocab, scored):
    logits, target = (
        list(torch.randn(2, 3, vocab, device=DEVICE) * 3),
        torch.randint(vocab, (3,), device=DEVICE),
    )

    def loss(backend, *views):
        options = Options(label_smoothing=0.1, backend=backend)
        return head_two_view_loss(
            Head(views), target, options, kl_weight=0.5, scored_views=scored
        ).loss

    assert_backends_agree(loss, logits)


def test_ties_masks_and_nothing_to_score():
    logits = torch.zeros(2, 9000, device=DEVICE)
    logits[:, :4100], logits[:, [4200, 4300, 8999]] = -math.inf, 1
    target = torch.tensor([4200, 8999], device=DEVICE)
    assert cross_entropy(logits, target, backend="triton").correct == 1
    assert_backends_agree(
        lambda backend, z: cross_entropy(z, target, backend=backend).loss, [logits]
    )
    assert cross_entropy(logits, target * 0 - 100, backend="triton").loss == 0


def check_shards():
    torch.manual_seed(0)
    (a, b, weight, _), target = problem(views=2, shape=(5,), vocab=7, device=DEVICE)
    start, stop = [0, 4, 7][dist.get_rank() :][:2]
    how = {"kl_weight": 2, "label_smoothing": 0.1, "shard": VocabShard(start, stop, 7)}
    assert_backends_agree(
        lambda backend, *x: linear_two_view_loss(*x, target, backend=backend, **how).loss,
        [a, b, weight[start:stop]],
    )


def test_shards():
    assert on_ranks(2, check_shards) == [None, None]


def test_the_parity_part_of_gpu_check(capsys):
    assert parity(DEVICE, 6, (37,))
    assert capsys.readouterr().out.count("ok   triton") == 3


def compile_all(capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from fairseq_ext.functional import _kernels

    types = {
        "width": "i32",
        "height": "i32",
        "on": "fp32",
        "off": "fp32",
        "bests": "*i64",
        "target_columns": "*i64",
    }
    variants = [
        (_kernels.measure_softmax, {"SMOOTH": True}),
        (_kernels.measure_divergence, {}),
        (_kernels.write_gradient, {"VIEWS": 1, "SCORED": 1}),
        (_kernels.write_gradient, {"VIEWS": 2, "SCORED": 2}),
    ]
    built = []
    for dtype in ("fp16", "bf16", "fp32"):
        for kernel, constants in variants:
            constants = {**constants, "BLOCK": 4096}
            known = {**types, "tile": f"*{dtype}", **dict.fromkeys(constants, "constexpr")}
            source = ASTSource(
                kernel, {name: known.get(name, "*fp32") for name in kernel.arg_names}, constants
            )
            assembly = triton.compile(
                source, GPUTarget("cuda", capability, 32), {"num_warps": 8}
            ).asm
            row_offset_is_wide = any(
                "arith.muli" in x and ": i64" in x for x in assembly["ttir"].splitlines()
            )
            built.append(
                bool(assembly["cubin"])
                and f"sm_{capability}" in assembly["ptx"]
                and row_offset_is_wide
            )
    return built


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_ahead_of_time(capability, tmp_path):
    from tests.support.commands import ROOT, execute

    code = f"from {__name__} import compile_all; print(compile_all({capability}))"
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert (
        execute(f"python -c '{code}'", env=env, cwd=ROOT).stdout.strip().endswith(str([True] * 12))
    )


def test_where_it_cannot_run_the_error_says_why(monkeypatch):
    logits, target = torch.zeros(1, 2), torch.tensor([0])
    with pytest.raises(ValueError, match="not fp64"):
        cross_entropy(logits.to(DEVICE).double(), target.to(DEVICE), backend="triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs a CUDA device, and this is on the CPU"):
        cross_entropy(logits, target, backend="triton")
    monkeypatch.setitem(__import__("sys").modules, "triton", None)
    with pytest.raises(ValueError, match="Triton is not installed"):
        cross_entropy(logits, target, backend="triton")
