import copy
from functools import partial

import pytest
import torch

from tests.support.commands import TRANSFORMER, assert_same_weights, resumes_exactly, train
from tests.support.models import FUSABLE, SPEECH, assert_same_loss, build, gradients
from tests.support.references import ALLOWANCE, symmetric, token_losses

R3F = (
    "--criterion label_smoothed_cross_entropy_r3f --label-smoothing 0.1 --eps 0.1 --r3f-lambda 0.7"
)


def input_embedding(model):
    return (model.encoder if hasattr(model, "encoder") else model.decoder).embed_tokens


def observed(criterion, model, sample, embedding=None):
    """The criterion's result, and what each embedding look-up gained from it."""
    embedding, lookups = embedding or input_embedding(model), []
    forward = embedding.forward

    def watch_last(*_):
        # Registered during the call, so that it runs after the criterion's own hook.
        handle = embedding.register_forward_hook(
            lambda _, tokens, output: (
                lookups.append((output - forward(*tokens)).detach()),
                handle.remove(),
            )[1]
        )

    with embedding.register_forward_pre_hook(watch_last):
        return criterion(model, sample), lookups


def plain_r3f(model, sample, noise, include_padding, scale):
    """Two separate passes. The first look-up of a pass is the source's."""
    clean = model(**sample["net_input"])[0]
    pending = [noise]
    add_noise = input_embedding(model).register_forward_hook(
        lambda _, __, output: output + pending.pop() if pending else output
    )
    with add_noise:
        noised = model(**sample["net_input"])[0]
    divergence = (
        symmetric(clean, noised) * ((sample["target"] != 1) | include_padding)
    ).sum() * scale
    return token_losses(clean, sample["target"], 0.1, "others", ignore=1).sum(), divergence


@pytest.mark.parametrize("model", FUSABLE)
@pytest.mark.parametrize("flags", ["--r3f-include-padding", "", "--r3f-normalize token"])
def test_matches_the_plain_formula(data, model, flags):
    _, network, criterion, sample = build(data, f"{FUSABLE[model]} {R3F} {flags}")
    (loss, size, log), (source, *others) = observed(criterion, network, sample)
    assert source[1::2].std() == pytest.approx(0.1, rel=0.2)
    assert not source[0::2].any()
    assert not any(lookup.any() for lookup in others), "only the source side is noised"
    scale = 1 if "token" in flags else size / len(sample["target"])
    smoothed, divergence = plain_r3f(network, sample, source[1::2], "padding" in flags, scale)
    assert log["symm_kl"].item() == pytest.approx(divergence.item(), rel=1e-3)
    assert_same_loss(loss, smoothed + 0.7 * divergence, network)


def test_uniform_noise_is_bounded_and_fresh(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {R3F} --noise-type uniform")
    state = torch.get_rng_state()
    first, second = (observed(criterion, model, sample)[1][0][1::2] for _ in range(2))
    assert -0.1001 < first.min() < -0.09 and 0.09 < first.max() < 0.1001
    assert not torch.allclose(first, second)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("flags", "training"), [("", False), ("--r3f-lambda 0", True)])
def test_the_clean_pass_alone(data, flags, training):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {R3F} {flags}")
    (loss, _, log), (lookup,) = observed(criterion, model.train(training), sample)
    assert len(lookup) == len(sample["target"]) and "symm_kl" not in log
    logits = model(**sample["net_input"])[0]
    assert_same_loss(
        loss, token_losses(logits, sample["target"], 0.1, "others", ignore=1).sum(), model
    )


@pytest.mark.parametrize("model", ["bart", "lstm", "language-model"])
def test_trains(data, tmp_path, model):
    folder = data / "lm" if model == "language-model" else data
    run = train(folder, tmp_path, f"{R3F} --max-epoch 4", model=FUSABLE[model])
    first, *_, last = run.column("nll_loss", "train")
    assert last < first
    assert "symm_kl" in run.records()[0] and "symm_kl" not in run.records("valid")[0]
    assert run.log.count("head is fused") == 1


@pytest.mark.parametrize("ranks", [1, 2])
@resumes_exactly
@pytest.mark.sampled("2]")
def test_a_killed_run_ends_where_an_unbroken_one_does(data, tmp_path, ranks):
    flags = (
        f"{R3F} --max-update 10 --save-interval-updates 4 --update-freq 2 --batch-size 3 "
        '--dropout 0.1 --eval-bleu --eval-bleu-args \'{"max_len_b": 3, "beam": 1}\''
    )
    unbroken = train(data, tmp_path / "unbroken", flags, ranks=ranks)
    killed = train(data, tmp_path, flags, ranks=ranks, kill_at=6, check=False)
    assert killed.outcomes[0].code == -9
    resumed = train(data, tmp_path, flags, ranks=ranks)
    assert resumed.column("num_updates")[0] == 5
    assert_same_weights(resumed.weights, unbroken.weights, tolerance=0)


def test_a_bad_flag_stops_the_run_before_training(data, tmp_path):
    run = train(data, tmp_path, f"{R3F} --noise-type pink --max-update 1", check=False)
    assert "--noise-type must be one of normal, uniform, got 'pink'" in run.log
    assert "begin training" not in run.log


@pytest.mark.parametrize("mode", ["fp16", "bf16", "autocast"])
def test_half_precision(data, mode):
    """Every gradient is as close to fp32's as the plain formula's in the same precision."""
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {R3F}")
    dtype = torch.float16 if mode == "fp16" else torch.bfloat16
    precision = partial(torch.autocast, "cpu", enabled=mode == "autocast")
    half = model if mode == "autocast" else copy.deepcopy(model).to(dtype)
    model.load_state_dict(half.state_dict())
    with precision():
        (loss, size, _), (source, *_) = observed(criterion, half, sample)
    assert loss.dtype == torch.float32

    def plain(network):
        noise = source[1::2].to(next(network.parameters()).dtype)
        smoothed, divergence = plain_r3f(network, sample, noise, False, size / 5)
        return smoothed + 0.7 * divergence

    def flat(value, network):
        parts = gradients(value, network).values()
        return value.detach(), torch.cat([part.flatten().float() for part in parts])

    with precision():
        naive = plain(half)
    results = flat(loss, half), flat(naive, half), flat(plain(model), model)
    for ours, theirs, exact in zip(*results):
        budget = (theirs - exact).norm() + ALLOWANCE[dtype][1] * exact.norm()
        assert (ours - exact).norm() <= budget < 0.2 * exact.norm()


def test_a_pass_that_is_repeated_unfused_gets_the_same_noise(data):
    losses = []
    for change in (lambda logits: logits, lambda logits: logits * 1):
        _, model, criterion, sample = build(data, f"{TRANSFORMER} {R3F} --dropout 0.2")
        model.register_forward_hook(lambda _, __, out, change=change: (change(out[0]), out[1]))
        losses.append(criterion(model, sample)[0])
    torch.testing.assert_close(*losses)


def test_speech_gets_the_noise_on_its_frames_and_none_on_padding(data):
    _, model, criterion, sample = build(data, f"{SPEECH} {R3F}")
    inputs, seen = sample["net_input"], []
    with model.register_forward_pre_hook(lambda _, __, k: seen.append(k), with_kwargs=True):
        loss, size, _ = criterion(model, sample)
    clean, noised = seen[0]["src_tokens"][0::2], seen[0]["src_tokens"][1::2]
    live = torch.arange(clean.shape[1]) < inputs["src_lengths"][:, None]
    assert torch.equal(clean, inputs["src_tokens"]) and not live.all()
    assert (noised - clean)[live].std() == pytest.approx(0.1, rel=0.1)
    assert not (noised - clean)[~live].any()
    a, b = (model(**{**inputs, "src_tokens": frames})[0] for frames in (clean, noised))
    divergence = symmetric(a, b)[sample["target"] != 1].sum() * size / 5
    smoothed = token_losses(a, sample["target"], 0.1, "others", ignore=1).sum()
    assert_same_loss(loss, smoothed + 0.7 * divergence, model)
