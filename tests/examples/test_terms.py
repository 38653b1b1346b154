"""The examples of terms and of a token loss, each against a formula written another way."""

import pytest
import torch

from fairseq_ext.testing import check_criterion
from tests.support.commands import NO_CASE, ROOT
from tests.support.references import token_losses


def logits_and_nll(model, sample):
    logits = model(**sample["net_input"])[0]
    return logits, token_losses(logits, sample["target"], ignore=1).sum()


def unlikelihood(model, sample):
    logits, loss = logits_and_nll(model, sample)
    for probabilities, target in zip(logits.softmax(-1), sample["target"].tolist()):
        for place, token in enumerate(target):
            for earlier in set(target[:place]) - {token} if token != 1 else ():
                loss = loss - (1 - probabilities[place, earlier]).log()
    return loss


def sparsemax(model, sample):
    """Equation 19 of the paper, with the support found by bisection."""
    live, loss = sample["target"] != 1, 0
    for z, target in zip(model(**sample["net_input"])[0][live], sample["target"][live]):
        low, high = z.max().item() - 1, z.max().item()
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if (z - middle).clamp(min=0).sum() > 1 else (low, middle)
        support = z[z > low]
        threshold = (support.sum() - 1) / len(support)
        loss = loss - z[target] + (support.square() - threshold**2).sum() / 2 + 0.5
    return loss


def contrastive(model, sample):
    source, lengths = (sample["net_input"][key] for key in ("src_tokens", "src_lengths"))
    pairs = []
    for tokens, length, target in zip(source, lengths, sample["target"]):
        encoded = model.encoder(tokens[tokens != 1][None], length[None])
        states = encoded["encoder_out"][0] if isinstance(encoded, dict) else encoded[0]
        pairs.append((states.mean(0)[0], model.decoder.embed_tokens(target[target != 1]).mean(0)))
    sources, targets = map(torch.stack, zip(*pairs))
    scores = torch.cosine_similarity(sources[:, None], targets[None], -1) * 10
    return logits_and_nll(model, sample)[1] - scores.log_softmax(-1).trace()


@pytest.mark.parametrize(
    ("example", "criterion", "reference", "options"),
    [
        ("unlikelihood", "fused_cross_entropy", unlikelihood, {}),
        ("sparsemax", "sparsemax", sparsemax, {}),
        ("encoder_contrastive", "fused_cross_entropy", contrastive, {"skip": ["split"]}),
    ],
    ids=["unlikelihood", "sparsemax", "contrastive"],
)
def test_it_keeps_every_rule(example, criterion, reference, options):
    flags = "" if example == criterion else f"--loss-terms {example}"
    folder = ROOT / "examples" / example
    check_criterion(criterion, flags, reference=reference, user_dir=folder, **options)


@pytest.mark.slow
@pytest.mark.sampled(NO_CASE)
def test_a_term_reaches_the_ranks_of_check_criterion():
    folder = ROOT / "examples/unlikelihood"
    check_criterion("fused_cross_entropy", "--loss-terms unlikelihood", user_dir=folder, ranks=2)
