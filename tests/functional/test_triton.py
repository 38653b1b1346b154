"""What the kernels need beyond the parity tests, which run on every back end."""

import json
import math
import re
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from benchmarks.contenders import HEADS, Problem, step_of
from benchmarks.instructions import compile_in_place_of_launches, dump
from fairseq_ext.functional import (
    Terms,
    VocabShard,
    cross_entropy,
    linear_objective,
    linear_two_view_loss,
)
from fairseq_ext.functional._engine import backends
from fairseq_ext.functional._engine import first_use as first_use_check
from fairseq_ext.functional._triton import launchers
from tests.support.commands import NO_CASE, ROOT, execute
from tests.support.pool import on_ranks
from tests.support.references import DEVICES, assert_within_budget, problem, value_and_gradients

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
        how = {"label_smoothing": 0.1, "backend": backend, "scored_views": scored}
        return linear_two_view_loss(*views, None, target, kl_weight=0.5, **how).loss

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


@pytest.fixture
def first_use(monkeypatch):
    """`auto` as on a GPU that it has not met yet. Gives the names of the kernels launched."""
    monkeypatch.setattr(backends, "_KERNEL_DEVICE", DEVICE)
    monkeypatch.setattr(first_use_check, "_passed", set())
    monkeypatch.setattr(first_use_check, "_failed", set())
    launched, launch = [], launchers._launch
    monkeypatch.setattr(
        launchers, "_launch", lambda *x, **how: (launched.append(x[0]), launch(*x, **how))
    )
    return launched


def every_loss(dtype=torch.float32, tokens=5, vocab=37, device=DEVICE, **options):
    torch.manual_seed(0)
    sizes = Problem(tokens, 16, vocab, padding=0.2, dtype=dtype, device=device)
    return [step_of(partial(loss, **options), inputs(sizes)) for _, loss, inputs in HEADS.values()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.sampled("dtype0")
def test_auto_checks_the_kernels_once_and_leaves_no_trace(first_use, dtype):
    for step in every_loss(dtype):
        state, before = torch.get_rng_state(), len(first_use)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            step()
        with_check = len(first_use) - before
        step()
        assert with_check == 2 * (len(first_use) - before - with_check) > 0
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("rows", "vocab"), [(1, 1), (1, 2), (6, 2), (6, 5000)])
def test_the_check_raises_no_false_alarm(first_use, rows, vocab):
    a, b = torch.randn(2, rows, vocab, device=DEVICE).half()
    target = torch.randint(vocab, (rows,), device=DEVICE)
    target[:3:2] = -100
    linear_two_view_loss(a, b, None, target, kl_weight=1e4, kl_on_ignored=True, z_loss=0.1)
    assert first_use_check._passed


def test_auto_leaves_the_cpu_and_fp64_to_torch(first_use, monkeypatch):
    every_loss(torch.float64)[0]()
    monkeypatch.setattr(backends, "_KERNEL_DEVICE", "cuda")
    every_loss(device="cpu")[0]()
    assert not first_use


def fail_to_compile(launch, *arguments, **how):
    raise RuntimeError("Failed to find C compiler")


def wrong_gradient(launch, name, programs, tile, *arguments, **how):
    launch(name, programs, tile, *arguments, **how)
    if name.endswith("gradient"):
        tile.mul_(1.02)


def wrong_statistic(launch, name, programs, tile, *arguments, **how):
    launch(name, programs, tile, *arguments, **how)
    if name == "measure_softmax":
        arguments[-3].mul_(1.02)


def wrong_argmax(launch, name, programs, tile, *arguments, **how):
    launch(name, programs, tile, *arguments, **how)
    if name == "measure_softmax":
        arguments[-6].add_(1)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (fail_to_compile, "Failed to find C compiler"),
        (wrong_gradient, "another gradient"),
        (wrong_argmax, "another argmax"),
        (wrong_statistic, "another shifted_sum"),
    ],
)
def test_auto_falls_back_with_one_warning(first_use, monkeypatch, fault, reason):
    monkeypatch.setattr(launchers, "_launch", partial(fault, launchers._launch))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        results = [step() for step in every_loss(torch.float16, vocab=3001) * 2]
    assert len(caught) == 1
    expected = [step() for step in every_loss(torch.float16, vocab=3001, backend="torch") * 2]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_contrastive_losses_have_kernels(first_use):
    from tests.functional.test_contrastive import ours, pairs, plain

    ids = torch.randint(6, (13,), device=DEVICE)
    for kind in ("siglip", "clip"):
        assert_within_budget(
            lambda *x, kind=kind: ours(kind, ids, *x, reduction="none").loss,
            partial(plain, kind, ids),
            pairs(13, DEVICE),
            torch.float16,
        )
        assert first_use[-1] == ("write_gradient" if kind == "clip" else "write_sigmoid_gradient")


def compile_for(capability):
    """Compile whatever the launchers ask for, as Triton's own launch would on that GPU."""
    backends._KERNEL_DEVICE, compiled = "cpu", compile_in_place_of_launches(capability)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for tokens, vocab, tile_rows in ((20, 50265, None), (1, 64, None), (21, 37, 3), (2, 2, 1)):
            for reduction in ("sum", "none"):
                how = {"backend": "triton", "tile_rows": tile_rows, "reduction": reduction}
                sizes = Problem(tokens, 8, vocab, padding=0.2, dtype=dtype)
                for _, loss, inputs in HEADS.values():
                    loss(*inputs(sizes), **how).sum().backward()
                a, b, hidden, theirs, weight, target = sizes.teacher_inputs(views=2)
                terms, teachers = Terms(teacher_weight=0.5), [(hidden, theirs, None)] * 3
                ensemble = linear_objective(
                    [a, b], weight, target, terms=terms, teachers=teachers, **how
                )
                ensemble.loss.sum().backward()
    return [inspect(binary) for binary in compiled.values()]


def inspect(binary):
    usage = dict(re.findall(r"(\w+):(\d+)", dump(binary, "--dump-resource-usage")))
    settings = {list(binary.src.signature)[i]: x for (i,), x in binary.src.constants.items()}
    # A loop is a label and, further down, a branch back to it.
    ptx = binary.asm["ptx"]
    loops = "".join(
        body for _, body in re.findall(r"(?s)(\$L__BB\w+):(.*?)bra(?:.uni)?\s+\1;", ptx)
    )
    return {
        "name": binary.name,
        "target": re.search(r"\.target sm_(\d+)", ptx)[1],
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "accesses": re.findall(r"(?:ld|st)\.global\S*", loops),
        "teachers": settings.get("TEACHERS", 0),
        "barriers": loops.count("bar.sync"),
        "wide_offsets": bool(re.search(r"arith.muli .*: i64", binary.asm["ttir"])),
    }


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.sampled(NO_CASE)
def test_each_kernel_compiles_once_per_dtype_and_mix_to_vector_accesses_with_no_spill(
    capability, tmp_path
):
    code = f"import json, {__name__} as t; print(json.dumps(t.compile_for({capability})))"
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = execute(f"python -c '{code}'", env=env, cwd=ROOT).stdout
    kernels = json.loads(re.search(r"^\[\{.*", output, re.MULTILINE)[0])
    mixes = {"measure_softmax": 2, "measure_divergences": 6, "write_gradient": 7}
    assert Counter(kernel["name"] for kernel in kernels) == {k: 3 * n for k, n in mixes.items()}
    for kernel in kernels:
        assert kernel["target"] == str(capability) and kernel["wide_offsets"], kernel
        assert kernel["spilled"] == kernel["barriers"] == 0 and kernel["registers"] <= 128, kernel
        # Each teacher after the first has its maximum and its sum read in the loop.
        scalars = [access for access in kernel["accesses"] if ".v4.b32" not in access]
        assert len(kernel["accesses"]) > len(scalars) <= 2 * max(0, kernel["teachers"] - 1), kernel


def compile_for_amd():
    from tests.functional.test_contrastive import ours, pairs

    torch.version.hip = "7.0"
    backends._KERNEL_DEVICE, compiled = "cpu", compile_in_place_of_launches("gfx942")
    a, b, hidden, theirs, weight, target = Problem(5, 8, 64).teacher_inputs(views=2)
    how = {"terms": Terms(teacher_weight=0.5, divergence="jsd"), "backend": "triton"}
    teachers = [(hidden, theirs, None)] * 2
    linear_objective([a, b], weight, target, teachers=teachers, **how).loss.backward()
    sides = (x.float() for x in pairs(5, "cpu"))
    ours("siglip", torch.arange(5), *sides, backend="triton").loss.sum()
    return sorted({binary.name for binary in compiled.values() if binary.asm["hsaco"]})


@pytest.mark.sampled(NO_CASE)
def test_the_kernels_compile_for_rocm(tmp_path):
    code = f"import {__name__} as t; print(t.compile_for_amd())"
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = execute(f"python -c '{code}'", env=env, cwd=ROOT).stdout
    assert "measure_divergences" in output and "sigmoid" in output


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


def test_a_launch_fixes_its_arithmetic_whatever_the_environment_says(monkeypatch):
    from fairseq_ext.functional._triton import kernels

    given, kernel = [], type(kernels.measure_softmax)
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *x, **how: (given.append(how), run(*x, **how)))
    every_loss(backend="triton")[0]()
    assert [options["enable_fp_fusion"] for options in given] == [False, False]


def test_each_thread_calls_cuda_once_before_its_first_kernel():
    calls = []
    tile = SimpleNamespace(is_cuda=True, device="a device", new_zeros=calls.append)
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            list(thread.map(launchers._bind_context, [tile] * 3))
    assert len(calls) == 2
