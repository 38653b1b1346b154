"""Repairs for speech recognition: each works with it, and fails in the known way without it."""

import copy
import shutil
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from fairseq.data.data_utils import compute_mask_indices

from fairseq_ext.compat.older import ctc_task
from tests.compat.test_recipe_repairs import without
from tests.support.commands import NO_CASE, ON_MAIN, USER_DIR, execute, main_only, run, train
from tests.support.models import build, parsed
from tests.support.recognisers import fine_tuning

needs_flashlight = pytest.mark.skipif(not find_spec("flashlight"), reason="needs flashlight-text")
VALIDATE = (
    f"--task {ctc_task()} --cpu --batch-size 2 --required-batch-size-multiple 1 "
    "--num-workers 0 --log-format json --distributed-backend gloo"
)
WORDS = ("A", "B", "C", "AB", "CA")


def changed(checkpoint, path, change):
    state = torch.load(checkpoint, weights_only=False)
    change(state["cfg"])
    torch.save(state, path)
    return path


def test_stock_ctc_validates_on_two_ranks(data, imported_ctc):
    flags = f"{data}/audio --path {imported_ctc[1]} {VALIDATE}"
    one, two = (run("validate", flags, ranks=n).records("valid")[-1] for n in (1, 2))
    assert one["wer"] > 0 and [two[x] for x in ("wer", "uer")] == [one[x] for x in ("wer", "uer")]
    failed = run("validate", flags, ranks=2, timeout=30, **without("empty-validation"))
    assert "KeyError: 'net_input'" in failed.outcomes[1].output


@main_only
def test_hubert_ctc_is_built(data, recogniser, tmp_path):
    fit = partial(train, data / "audio", tmp_path, "--criterion ctc --max-update 1 --no-save")
    assert fit(model=recogniser("hubert")).column("loss")
    assert "'autoregressive' not in" in fit(model=recogniser("hubert"), **without("hubert-ctc")).log


@pytest.mark.parametrize("kind", ["static", "uniform", "normal", "poisson"])
def test_where_no_span_is_drawn_nothing_is_masked(kind):
    """The repair "empty-masks"."""
    np.random.seed(0)
    masks = [compute_mask_indices((2, 16), None, 0.1, 4, kind) for _ in range(200)]
    assert {(mask.shape, mask.dtype.name) for mask in masks} == {((2, 16), "bool")}
    assert 60 < sum(mask.any() for mask in masks) < 100  # 0.4 spans are expected


def test_a_row_with_no_span_leaves_the_others_theirs():
    padding = torch.arange(4000) >= torch.tensor([[4000], [4]])
    mask = compute_mask_indices((2, 4000), padding, 0.002, 4, require_same_masks=False)
    assert mask.any(1).tolist() == [True, False]
    with pytest.raises(ValueError, match="low >= high"):
        compute_mask_indices((2, 16), None, 0.9, 4, "uniform", 20)


def as_in_2020(cfg):
    cfg["task"].update(_name="audio_pretraining", eval_wer=False, lost_setting=1)
    cfg["model"]["w2v_args"]["task"].update(eval_wer=False, lost_setting=1)


@pytest.mark.skipif(ON_MAIN, reason="it drops such keys itself")
def test_an_older_checkpoint_loads_with_one_warning(data, imported_ctc, tmp_path):
    older = changed(imported_ctc[1], tmp_path / "older.pt", as_in_2020)
    new, old = (
        run("validate", f"{data}/audio --path {x} {VALIDATE}") for x in (imported_ctc[1], older)
    )
    assert old.records("valid")[-1]["uer"] == new.records("valid")[-1]["uer"]
    assert old.log.count("which are left out") == 1 and "out: eval_wer, lost_setting" in old.log
    failed = run("validate", f"{data}/audio --path {older} {VALIDATE}", **without("older-tasks"))
    assert "Key 'eval_wer' not in 'AudioPretrainingConfig'" in failed.log


def test_a_recogniser_from_before_hydra_loads(data, recogniser, tmp_path):
    flags = f"{recogniser('wav2vec')} --criterion ctc"
    args, model = copy.copy(parsed(data, flags)), build(data, flags).model
    args.task = "audio_pretraining"
    history = [
        {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}, "num_updates": 0}
    ]
    state = {"args": args, "model": model.state_dict(), "optimizer_history": history}
    torch.save({**state, "extra_state": {}}, tmp_path / "old.pt")
    assert run("validate", f"{data}/audio --path {tmp_path}/old.pt {VALIDATE}").column(
        "uer", "valid"
    )[-1]


def test_a_fine_tuned_checkpoint_serves_as_w2v_path(data, imported_ctc, tmp_path):
    model = f"{fine_tuning('pre-norm', imported_ctc[1])} --layerdrop 0.25"
    flags = "--criterion ctc --max-update 1 --lr 0"
    result = train(data / "audio", tmp_path, flags, model=model, user_dir=None)
    assert "leaves its trained head; to keep that too" in result.log
    weights = result.weights
    for name, weight in torch.load(imported_ctc[1], weights_only=False)["model"].items():
        assert weights[name].equal(weight) == ("w2v_model" in name), name
    stored = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)["cfg"]["model"]
    assert stored["w2v_args"]["model"]["encoder_layerdrop"] == 0.25
    how = {"model": model, "user_dir": None, **without("fine-tuned-w2v-path")}
    assert train(data / "audio", tmp_path / "stock", flags, **how).outcomes[0].code


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder, others = tmp_path_factory.mktemp("lm"), ("<unk>", "<s>", "</s>")
    (folder / "lexicon.txt").write_text("".join(f"{x}\t{' '.join(x)} |\n" for x in WORDS))
    unigrams = "".join(f"-0.9\t{word}\t0\n" for word in (*others, *WORDS))
    (folder / "lm.arpa").write_text(
        f"\\data\\\nngram 1=8\nngram 2=1\n\n\\1-grams:\n{unigrams}\n"
        "\\2-grams:\n-0.1\tA B\n\n\\end\\\n"
    )
    return folder / "lm.arpa", folder / "lexicon.txt"


@needs_flashlight
def test_validation_decodes_with_a_language_model(data, imported_ctc, language_model, tmp_path):
    apart = dict(zip(("wer_kenlm_model", "wer_lexicon"), map(str, language_model)))

    def validate(name, settings=apart, **how):
        change = lambda cfg: cfg["criterion"].update(settings, _name=name)  # noqa: E731
        path = changed(imported_ctc[1], tmp_path / "model.pt", change)
        return run(
            "validate", f"{data}/audio --path {path} {VALIDATE} --user-dir {USER_DIR}", **how
        )

    stock, ours = (validate(name).records("valid")[-1] for name in ("ctc", "fused_ctc"))
    assert stock["wer"] == ours["wer"] != ours["raw_wer"] == stock["raw_wer"]
    as_tuple = {"wer_args": str((*map(str, language_model), 2, -1))}
    assert validate("fused_ctc", as_tuple).column("wer", "valid")[-1] == stock["wer"]
    assert "No module named 'examples" in validate("ctc", **without("kenlm-decoder")).log


@needs_flashlight
@pytest.mark.sampled(NO_CASE)
@pytest.mark.skipif(ON_MAIN, reason="its script cannot write its results")
def test_the_manuals_command_starts_fairseqs_decoder(data, imported_ctc, language_model, tmp_path):
    from tests.test_docs import blocks

    (command,) = [text for text in blocks("docs/speech.md", "shell") if "infer.py" in text]
    shutil.copytree(data / "audio", tmp_path / "data")
    (tmp_path / "steps.sh").write_text(f"{command.strip()} decoding.wordscore=9")
    env = dict(zip(("CHECKPOINT", "LM", "LEXICON"), map(str, (imported_ctc[1], *language_model))))
    output = execute(f"{shutil.which('bash')} -e steps.sh", env=env, cwd=tmp_path).stdout
    assert "Word error rate: " in output
    lines = (tmp_path / "decoded/hypo.word").read_text().splitlines()
    written = {word for line in lines for word in line.split()[:-1]}
    assert len(lines) == 6 and written and written <= set(WORDS)
