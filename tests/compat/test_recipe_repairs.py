"""Repairs that single recipes need: each works with it, and fails in the known way without it."""

import re
import sys
from functools import partial

import pytest
import sacrebleu
import torch

from fairseq_ext import predict
from fairseq_ext.compat import SWITCH
from tests.recipes.table import RECIPES
from tests.recipes.test_recipes import fit, places  # noqa: F401
from tests.support.commands import (
    DECODER,
    ENCODER,
    NO_CASE,
    ON_MAIN,
    TRAINING,
    TRANSFORMER,
    execute,
    forget_fairseq,
    main_only,
    run,
    train,
)
from tests.support.processes import assert_success, launch
from tests.support.tables import CLASSIFIER

release_only = pytest.mark.skipif(ON_MAIN, reason="the main branch has mended it")


def without(repair):
    return {"env": {SWITCH: repair}, "check": False}


@pytest.mark.parametrize(
    ("repair", "recipe", "symptom"),
    [
        ("mbart-task", "mBART fine-tuning", "no attribute 'args'"),
        pytest.param("denoising-flags", "BART denoising", "conflicting option", marks=release_only),
        pytest.param(
            "wav2vec-seq2seq",
            "wav2vec 2.0 with a decoder",
            "no attribute 'long'",
            marks=release_only,
        ),
    ],
)
def test_a_recipe_fails_without(places, tmp_path, repair, recipe, symptom):  # noqa: F811
    assert symptom in fit(RECIPES[recipe], places, tmp_path, 1, **without(repair)).log


@pytest.mark.skipif(ON_MAIN, reason="data2vec needs torchvision there")
def test_data2vec_text_cannot_resume_without(places, tmp_path):  # noqa: F811
    again = partial(fit, RECIPES["data2vec, text"], places, tmp_path)
    again(1)
    assert "no attribute 'target_model'" in again(2, **without("data2vec-text")).log


def read_audio(path):
    forget_fairseq()
    from fairseq.data.audio.audio_utils import get_waveform

    return get_waveform(str(path), output_sample_rate=16000)[0].shape


def test_audio_that_needs_no_conversion_is_read(places):  # noqa: F811
    path = places["audio"] / "0train.wav"
    assert launch(read_audio, path)[0].value == (1, 8000)
    assert "torchaudio" in launch(read_audio, path, env={SWITCH: "audio-without-sox"})[0].output


def test_audio_that_needs_sox_gets_the_true_cause():
    from fairseq.data.audio.audio_utils import convert_waveform

    with pytest.raises(ImportError, match=r"2 channels at 8000 Hz .* gone since torchaudio 2\.9"):
        convert_waveform(torch.zeros(2, 9), 8000, to_mono=True)


def test_bleu_while_fine_tuning_on_speech(places, tmp_path):  # noqa: F811
    recipe = RECIPES["wav2vec 2.0 with a decoder"]
    task = {**recipe.flags["task"], "eval_bleu": True, "eval_bleu_args": '{"max_len_b": 4}'}
    recipe = recipe._replace(flags={**recipe.flags, "task": {**task, "eval_bleu_detok": "space"}})
    assert 0 <= fit(recipe, places, tmp_path, 1).column("bleu", "valid")[0] <= 100
    assert "compute_bleu" in fit(recipe, places, tmp_path / "bare", 1, **without("speech-bleu")).log


@pytest.mark.parametrize(
    "model",
    [
        CLASSIFIER,
        f"--task sentence_prediction --arch bart_base {ENCODER} {DECODER} "
        "--add-prev-output-tokens --init-token 0 --max-positions 64",
    ],
    ids=["roberta", "bart"],
)
@pytest.mark.sampled("roberta")
def test_r4f_resumes_and_predicts(tables, tmp_path, model):
    flags = (
        "--criterion sentence_prediction_r3f --num-classes 3 --spectral-norm-classification-head"
    )
    again = partial(train, tables / "data", model=model)
    whole = again(tmp_path / "whole", f"{flags} --max-update 4")
    again(tmp_path, f"{flags} --max-update 2")
    assert "KeyError" in again(tmp_path, f"{flags} --max-update 4", **without("spectral-heads")).log
    resumed = again(tmp_path, f"{flags} --max-update 4")
    assert resumed.column("loss") == whole.column("loss")[2:]
    summary = predict(tmp_path / "checkpoint_last.pt", tables / "valid.csv", tmp_path / "out.tsv")
    accuracy = resumed.column("accuracy", "valid")[-1]
    assert summary.metrics["accuracy"] == pytest.approx(accuracy, abs=1e-3)


@pytest.mark.sampled(NO_CASE)
def test_score_with_sacrebleu(tmp_path):
    texts = {
        "sys": ["the cat sat on a mat", "", "a b"],
        "ref": ["the cat sat on the mat", "x", "a b"],
    }
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    expected = sacrebleu.corpus_bleu(texts["sys"], [texts["ref"]]).format()
    piped = execute(
        f"fairseq-score --sacrebleu --ref {tmp_path}/ref", input="\n".join(texts["sys"])
    )
    assert expected in piped.stdout
    files = f"--ref {tmp_path}/ref --sys {tmp_path}/sys"
    assert expected in run("score", f"--sacrebleu {files}").log
    assert "TypeError" in run("score", f"--sacrebleu {files}", **without("score-sacrebleu")).log
    plain = [run("score", files, **how).log for how in ({}, without("score-sacrebleu"))]
    assert len({re.search("BLEU4.*", log)[0] for log in plain}) == 1


def encode_on_nvidias_torch(data):
    torch.__version__ = type(torch.__version__)("2.8.0a0+5228986c39")
    forget_fairseq()
    del sys.modules["tests.support.models"]
    from tests.support.models import build

    _, model, _, sample = build(data, TRANSFORMER)
    inputs = sample["net_input"]["src_tokens"], sample["net_input"]["src_lengths"]
    plain, scripted = model.encoder.eval(), torch.jit.script(model.encoder.eval())
    torch.testing.assert_close(*(x(*inputs)["encoder_out"] for x in (plain, scripted)))


@release_only
def test_a_torch_whose_version_has_letters(data):
    assert_success(launch(encode_on_nvidias_torch, data))
    (bare,) = launch(encode_on_nvidias_torch, data, env={SWITCH: "torch-version"})
    assert "invalid literal for int()" in bare.output


@pytest.mark.sampled(NO_CASE)
def test_torchs_older_launcher(data, tmp_path):
    flags = "--max-update 1 --no-save --disable-validation"
    launcher = "python -m torch.distributed.launch --standalone --nproc-per-node 2 -m"
    log = execute(f"{launcher} fairseq_cli.train {data} {TRAINING} {TRANSFORMER} {flags}").stdout
    assert "training on 2 devices" in log
    bare = train(data, tmp_path, f"{flags} --local-rank=0", **without("local-rank"))
    assert "unrecognized arguments: --local-rank" in bare.log


def poison_a_gradient():
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    # The square root of 0 is fine, and its gradient is not.
    TransformerEncoderLayerBase.residual_connection = lambda _, x, rest: rest + (x * 0).sqrt()


@pytest.mark.parametrize("criterion", ["cross_entropy", "label_smoothed_cross_entropy_r3f"])
def test_a_nan_gradient_is_traced_to_its_layer(data, tmp_path, criterion):
    fail = partial(train, data, tmp_path, f"--criterion {criterion}", prelude=[poison_a_gradient])
    log = fail(check=False).log
    assert re.search(r"NaN detected in output of encoder\.layers\.0\.\w+, .* backward", log)
    assert "StopIteration" not in log and "StopIteration" in fail(**without("nan-detector")).log


def test_generation_leaves_out_no_sentence(data, teacher):
    options = f"{data} --path {teacher} --gen-subset valid --cpu --batch-size 8 --max-len-b 2"
    assert run("generate", options).log.count("\nH-") == 14
    if ON_MAIN:
        assert run("generate", options, **without("last-batch")).log.count("\nH-") == 8


@main_only
def test_ranks_train_alone_without_the_repair(data, tmp_path):
    both = partial(train, data, tmp_path, "--max-update 1 --no-save", ranks=2)
    assert "training on 2 devices" in both().log
    assert "training on 1 devices" in both(**without("torchrun-variables")).log
