"""`--report-generation`, against sacrebleu on the output of fairseq-generate."""

import json
import re

import numpy as np
import pytest
import sacrebleu
import torch

from tests.support import faults
from tests.support.commands import (
    DECODER,
    ENCODER,
    TRANSFORMER,
    USER_DIR,
    assert_same_weights,
    run,
    train,
)
from tests.support.models import LANGUAGE_MODEL, build, logged
from tests.support.translations import JOINING, LEARN, TASKS

REPORT = "--report-generation bleu,chrf --generation-max-len-b 12"
FCONV = "--arch fconv --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8"
FCONV += " --encoder-layers [(8,3)] --decoder-layers [(8,3)]"


def generated(data, checkpoint, flags, joining):
    """The hypotheses, and the references as they were before they were binarised."""
    flags += f" --path {checkpoint} --gen-subset valid --cpu --max-len-b 12 --num-workers 0"
    log = run("generate", f"{data} {flags} --post-process {joining} --batch-size 1").log
    references = re.findall(r"^T-\d+\t(.*)", log, re.MULTILINE)
    # The corpus has one unknown word, which under SentencePiece ends the word before it.
    references = [text.replace("<<unk>>", "unheard") for text in references]
    return re.findall(r"^D-\d+\t.*?\t(.*)", log, re.MULTILINE), references


def scores(hypotheses, references, suffix=""):
    return {
        f"bleu{suffix}": sacrebleu.corpus_bleu(hypotheses, [references]).score,
        f"chrf{suffix}": sacrebleu.corpus_chrf(hypotheses, [references]).score,
    }


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.sampled("round")
def test_two_ranks_log_what_sacrebleu_gives_for_generates_output(translations, tmp_path, task):
    folder, model = TASKS[task]
    data, multilingual = translations / folder, "--lang-pairs" in model
    flags = f"{LEARN} {REPORT} --max-epoch 15 --validate-interval 15 --save-interval 15"
    # An odd number of batches, so the second rank gets a dummy. Padding reaches into a clip.
    flags += f" --batch-size-valid {1 if task == 'speech' else 6} --ddp-backend legacy_ddp"
    flags += " --report-by-corpus" * multilingual
    (record,) = train(data, tmp_path, flags, model=model, ranks=2).records("valid")
    own = re.findall(r"--(?:task|lang-pairs|langs) \S+|--decoder-langtok|--lang-tok-\S+", model)
    expected, everything = {}, ([], [])
    for language in ("tgt", "alt")[: 1 + multilingual]:
        side = "--prefix-size 1" if task == "speech" else f"-s src -t {language}"
        joining = JOINING[language if folder == "apart" else "tgt"]
        texts = generated(data, tmp_path / "checkpoint_last.pt", f"{' '.join(own)} {side}", joining)
        expected |= scores(*texts, f"_src-{language}") if multilingual else {}
        everything = [whole + part for whole, part in zip(everything, texts)]
    expected |= scores(*everything)
    assert len(everything[1]) == 13 + 5 * multilingual and "unheard" in "".join(everything[1])
    assert all(3 < score < 99 for score in expected.values())
    assert {key: record[key] for key in expected} == pytest.approx(expected, abs=0.006)
    if task == "round-robin":
        flags = f"{' '.join(own)} --cpu --batch-size 4 --user-dir {USER_DIR} --log-format json"
        again = run("validate", f"{data} {flags} --path {tmp_path}/checkpoint_last.pt")
        assert all(again.records("valid")[-1][key] == record[key] for key in expected)


def test_the_round_robins_repeats_count_once_with_no_log_by_corpus(translations, tmp_path):
    folder, model = TASKS["round-robin"]
    flags = f"{LEARN} {REPORT} --max-epoch 3 --validate-interval 3 --no-save"
    plain, by_corpus = (
        train(translations / folder, tmp_path, f"{flags} {own}", model=model).records("valid")[0]
        for own in ("", "--report-by-corpus")
    )
    assert plain["chrf"] == by_corpus["chrf"] > 0 and "chrf_src-alt" not in plain


def test_the_best_checkpoint_has_the_highest_score_and_stocks_bleu(translations, tmp_path):
    flags = f"{LEARN} --max-epoch 6 --validate-interval 2 --save-interval 2"
    ours = f"{flags} {REPORT} --generation-beam 2 --best-checkpoint-metric chrf"
    search = json.dumps({"beam": 2, "max_len_b": 12})
    stock = f"{flags} --no-save --eval-bleu --eval-bleu-remove-bpe --eval-bleu-args '{search}'"
    folder, model = TASKS["translation"]
    ours, stock = (
        train(translations / folder, tmp_path / str(len(x)), x, model=model) for x in (ours, stock)
    )
    assert ours.column("bleu", "valid") == [round(x, 2) for x in stock.column("bleu", "valid")]
    found = ours.column("chrf", "valid")
    assert ours.records("valid")[-1]["best_chrf"] == max(found) > min(found)


@pytest.mark.parametrize(
    "model",
    [f"--arch bart_base {ENCODER} {DECODER} --decoder-layerdrop 0.3", FCONV],
    ids=["bart", "fconv"],
)
def test_it_changes_no_update(data, tmp_path, model):
    flags = "--criterion fused_cross_entropy --dropout 0.2 --max-update 4 --no-save"
    flags += " --validate-interval-updates 2 --batch-size 5"
    plain, reported = (train(data, tmp_path, f"{flags} {x}", model=model) for x in ("", REPORT))
    assert_same_weights(reported.weights, plain.weights, tolerance=0)
    assert all(reported.column("chrf", "valid"))


def test_it_leaves_the_random_streams(data):
    flags = f"{TRANSFORMER} --decoder-layerdrop 0.3 --criterion fused_cross_entropy"

    def after_validation(own):
        _, model, criterion, sample = build(data, f"{flags} {own}")
        model.decoder.layers[0].fc1.register_forward_hook(lambda *_: np.random.rand() and None)
        torch.manual_seed(0), np.random.seed(0)
        criterion(model.eval(), sample)
        return torch.rand(1).item(), np.random.rand()

    assert after_validation(REPORT) == after_validation("")


def test_a_search_sees_the_newest_weights(data):
    flags = f"{FCONV} --criterion fused_cross_entropy {REPORT}"
    (_, used, criterion, sample), fresh = build(data, flags), build(data, flags).model

    def chrf(model):
        return logged(criterion, criterion(model.eval(), sample)[2])["chrf"]

    before = chrf(used)
    for model in (used, fresh):
        model.decoder.convolutions[0].weight_g.data *= -30
    assert chrf(used) == chrf(fresh) != before


def test_a_prepared_bart_is_compared_as_text(pretrained, tmp_path):
    from fairseq_ext.tools.classification.seq2seq import prepare_seq2seq
    from tests.support.tables import write_csv

    rows = [("a cat sat", "the cat, it sat"), ("a dog", "dogs")]
    table = write_csv(tmp_path / "rows.csv", rows, ("text", "summary"))
    splits = {"train": table, "valid": table}
    prepare_seq2seq(splits, tmp_path / "data", "summary", pretrained=pretrained("bart")[1])
    flags = f"{TRANSFORMER} --criterion fused_cross_entropy"
    _, model, criterion, sample = build(tmp_path / "data", flags, sentences=2)
    assert sorted(x.strip() for x in criterion.texts(model, sample)) == ["dogs", "the cat, it sat"]


def test_the_jobs_bpe_decodes(translations, tmp_path):
    folder, model = TASKS["translation"]
    flags = f"{LEARN} {REPORT} --max-update 1 --no-save --bpe characters"
    assert "joined by Characters" in train(translations / folder, tmp_path, flags, model=model).log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--report-generation rouge", "--report-generation .*bleu.*chrf.*rouge"),
        ("--report-generation bleu --bleu-tokenize jp", "no tokeniser 'jp'; choose from .*zh"),
        ("--report-generation bleu --eval-bleu", "both log bleu"),
        ("--generation-beam 0", "--generation-beam must be"),
    ],
    ids=range(4),
)
def test_bad_flags_are_refused(data, flags, message):
    with pytest.raises(ValueError, match=message):
        build(data, f"{TRANSFORMER} --criterion fused_cross_entropy {flags}")


@pytest.mark.parametrize(
    ("model", "flags", "ranks", "message"),
    [
        (LANGUAGE_MODEL, "", 1, "needs a model that generates from a source"),
        (TRANSFORMER, "--best-checkpoint-metric bleu_de-en", 1, "choose from bleu, chrf, or"),
        (TRANSFORMER, "--ddp-backend fully_sharded", 2, "another number of steps on each rank"),
    ],
    ids=["language-model", "metric", "sharded"],
)
@pytest.mark.sampled("language|metric")
def test_a_job_that_cannot_report_ends_before_training(
    data, tmp_path, model, flags, ranks, message
):
    flags = f"--criterion fused_cross_entropy {REPORT} --max-update 1 {flags}"
    how = {
        "model": model,
        "ranks": ranks,
        "check": False,
        "prelude": [faults.stand_in_for_cuda] * (ranks - 1),
    }
    failed = train(data / "lm" if model == LANGUAGE_MODEL else data, tmp_path, flags, **how)
    assert message in failed.log.splitlines()[-1] and not failed.records()
