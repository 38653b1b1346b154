"""`--sentence-weights`, `--corpus-weights` and `--report-by-corpus`."""

import math
import pickle
import shutil
import weakref
from bisect import bisect
from functools import partial

import pytest
import torch
from fairseq import options, tasks

from fairseq_ext.compat import SWITCH
from fairseq_ext.tools.classification.prepare import prepare
from tests.support import models
from tests.support.catalogue import JOBS
from tests.support.commands import (
    TRANSFORMER,
    USER_DIR,
    assert_ranks_agree,
    assert_same_weights,
    resumes_exactly,
    run,
    train,
)
from tests.support.models import (
    LANGUAGE_MODEL,
    MASKED_LM,
    MULTILINGUAL,
    SPEECH,
    assert_same_loss,
    build,
    logged,
)
from tests.support.references import Operations, token_losses
from tests.support.tables import CLASSIFIER, labelled_rows, write_csv

SMOOTHED = "--criterion fused_label_smoothed_cross_entropy --label-smoothing 0.1"
TWO_VIEWS = "--loss-terms r3f,rdrop --rdrop-alpha 2 --r3f-normalize token --eps 0"
TAUGHT = "--loss-terms r3f,rdrop,distill"
MIXED = MULTILINGUAL["translation_multi_simple_epoch"]
MIXED += " --max-source-positions 64 --max-target-positions 64"


def weight_of(line):
    return (line * 7 % 5) / 2


def write_weights(folder, lines, weigh=weight_of):
    (folder / "weights.txt").write_text("".join(f"{weigh(line)}\n" for line in range(lines)))
    return f"--sentence-weights {folder}/weights.txt"


@pytest.fixture(scope="module")
def shards(data, tmp_path_factory):
    """`train`, of 40 lines, and `train1`, which is the 14 of `valid`."""
    folder = tmp_path_factory.mktemp("shards")
    for path in data.glob("*.*"):
        shutil.copy(path, folder)
        if path.name.startswith("valid"):
            shutil.copy(path, folder / path.name.replace("valid", "train1"))
    return folder


CASES = {
    "smoothed": (f"{TRANSFORMER} {SMOOTHED} --subtract-target-entropy --ignore-prefix-size 1", 40),
    "terms": (f"{TRANSFORMER} {SMOOTHED} {TWO_VIEWS} {TAUGHT} --teacher-path {{teacher}}", 40),
    "unfused": (
        "--arch fconv --encoder-embed-dim 8 --decoder-embed-dim 8 --dropout 0 "
        "--encoder-layers [(8,3)] --decoder-layers [(8,3)] --criterion fused_cross_entropy",
        40,
    ),
    "language model": (f"{LANGUAGE_MODEL} --criterion fused_cross_entropy", 40),
    "masked": (f"{MASKED_LM} --criterion fused_masked_lm {TWO_VIEWS}", 40),
    "joint": (f"{SPEECH} {SMOOTHED.replace(' --l', '_with_ctc --l')}", 40),
    "alignment": (
        f"{JOBS['fused_label_smoothed_cross_entropy_with_alignment'][0]} "
        f"{SMOOTHED.replace(' --l', '_with_alignment --l')}",
        40,
    ),
    "classes": (f"{CLASSIFIER} --num-classes 3 --criterion sentence_prediction_r3f --eps 0.3", 100),
    "ctc": (
        "{recogniser} --criterion fused_ctc --loss-terms cr_ctc,inter_ctc --inter-ctc-layers 1 "
        "--cr-ctc-warmup 0 --dropout 0.2 --min-sample-size 8100",
        6,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_weight_multiplies_its_own_sentences_loss(
    data, tables, teacher, recogniser, tmp_path, case
):
    flags, lines = CASES[case]
    flags = flags.format(teacher=teacher, recogniser=recogniser("wav2vec", "big"))
    source = tables / "data" if case == "classes" else data
    task, model, plain, _ = build(source, flags)
    for module in model.modules() if case != "ctc" else ():
        module.p = 0.0

    def call(weigh=None, training=True):
        """With the same noise and dropout each time."""
        own = write_weights(tmp_path, lines, weigh) if weigh else ""
        _, _, criterion, sample = build(source, f"{flags} {own}", sentences=4)
        torch.manual_seed(3)
        loss, size, log = criterion(model.train(training), sample)
        return loss, size, logged(criterion, log), sample

    loss, size, log, sample = call(weight_of)
    # The first clip is too short for the task, so each id is one line before its own.
    rows = (sample["id"] + (case == "ctc")).tolist()
    alone = [call(lambda line, row=row: int(line == row))[0] for row in rows]
    whole, whole_size, whole_log, _ = call()
    torch.testing.assert_close(sum(alone), whole)
    assert_same_loss(loss, sum(weight_of(row) * x for row, x in zip(rows, alone)), model, 1e-3)
    unweighted = "accuracy" if case == "classes" else "nll_loss"
    # Stock's `cross_entropy` logs its NLL as `loss` alone.
    expected = whole_log["loss" if "fused_cross_entropy" in flags else unweighted]
    assert size == whole_size and log[unweighted] == expected
    assert call(weight_of, training=False)[0] == call(training=False)[0]
    if case not in ("classes", "ctc", "masked"):
        # Each is that sentence's, and no other's. These criterions have no noise to repeat.
        dataset = task.dataset("train")
        single = [plain(model.train(), dataset.collater([dataset[row]]))[0] for row in rows]
        torch.testing.assert_close(alone, single, rtol=0.02 * (case == "joint") + 1e-4, atol=0)


def test_masked_positions_get_their_sentences_weight(data, tmp_path):
    flags = f"{MASKED_LM} --criterion fused_masked_lm {write_weights(tmp_path, 40)}"
    _, model, criterion, sample = build(data, flags)
    each = token_losses(model(**sample["net_input"])[0], sample["target"], ignore=1).sum(1)
    assert_same_loss(criterion(model, sample)[0], each @ weight_of(sample["id"]), model)


def test_regression_under_two_views(tmp_path):
    rows = [(text, len(label) / 4) for text, label in labelled_rows(20, 0)]
    table = write_csv(tmp_path / "rows.csv", rows, ("text", "score"))
    prepare({"train": table, "valid": table}, tmp_path / "data", regression=True)
    flags = f"{CLASSIFIER} --num-classes 1 --criterion sentence_prediction_r3f --regression-target"
    flags += f" --loss-terms rdrop --rdrop-alpha 6 --dropout 0.5 {write_weights(tmp_path, 20)}"
    _, model, criterion, sample = build(tmp_path / "data", flags)
    outputs = []
    head = model.classification_heads["sentence_classification_head"]
    head.register_forward_hook(lambda _, __, output: outputs.append(1e3 * output) or outputs[-1])
    loss = criterion(model, sample)[0]
    (a, b), target = outputs[0].view(-1, 2).T, sample["target"].flatten()
    each = (a - target).square() + (b - target).square() + 3 * (a - b).square()
    assert loss.item() == pytest.approx((each @ weight_of(sample["id"])).item(), rel=1e-5)


def test_weights_cost_no_product_and_the_log_no_wait(shards, tmp_path):
    counts = []
    for flags in (
        "",
        f"{write_weights(tmp_path, 54)} --corpus-weights train1=2 --report-by-corpus",
    ):
        _, model, criterion, sample = build(shards, f"{TRANSFORMER} {SMOOTHED} {flags}")
        criterion(model, sample)  # past the probe
        with Operations() as seen:
            criterion(model, sample)[0].backward()
        counts.append((seen.multiply_adds, seen.host_reads))
    assert counts[0] == counts[1]


def test_a_weight_follows_its_line_through_shards_and_upsampling(data, shards, tmp_path):
    flags = f"{TRANSFORMER} {SMOOTHED} {write_weights(tmp_path, 54, lambda line: line + 1)}"
    task, _, criterion, _ = build(
        shards, f"{flags} --upsample-primary 3 --corpus-weights train1=0.5"
    )
    lines = [x for split in ("train", "valid") for x in (data.parent / f"{split}.tgt").open()]
    # As a loader's worker gets it.
    dataset = pickle.loads(pickle.dumps(task.dataset("train")))
    batch = dataset.collater([dataset[index] for index in torch.randperm(134).tolist()])
    weights, corpora = criterion.corpora.weights(batch), criterion.corpora.of(batch)
    assert criterion.corpora.names == ["train", "train1"] and corpora.sum() == 14
    for target, weight, corpus in zip(batch["target"], weights, corpora):
        line = lines[int(weight * (1 + corpus)) - 1]
        assert task.tgt_dict.string(target, extra_symbols_to_ignore={1}) == line.strip()


@pytest.mark.parametrize(
    "flags",
    [
        MULTILINGUAL["multilingual_translation"],
        f"{MULTILINGUAL['multilingual_translation']} --decoder-langtok --upsample-primary 2",
        f"{MIXED} --upsample-primary 2 --sampling-method temperature",
        f"{MIXED} --lang-tok-replacing-bos-eos --virtual-epoch-size 50",
    ],
    ids=range(4),
)
def test_a_weight_follows_its_line_through_language_pairs(data, tmp_path, flags):
    folder = shutil.copytree(data / "multi", tmp_path / "multi")
    for path in folder.glob("valid.src-tgt.*"):
        shutil.copy(path, folder / path.name.replace("valid", "train1"))
    files = ("train.tgt", "valid.tgt", "train.src")
    lines = [x for name in files for x in (data.parent / name).read_text().splitlines()]
    flags += f" {SMOOTHED} {write_weights(tmp_path, 94, lambda line: line + 1)}"
    flags += " --max-source-positions 64 --max-target-positions 64"
    task, _, criterion, _ = build(tmp_path, flags, sentences=0)
    dataset = task.dataset("train")
    batch = dataset.collater([dataset[index] for index in dataset.ordered_indices()])
    seen = set()
    for part in [batch] if "id" in batch else batch.values():
        for target, weight in zip(part["target"], criterion.corpora.weights(part).int().tolist()):
            words = task.target_dictionary.string(target, extra_symbols_to_ignore={1}).split()
            assert [x for x in words if x.startswith("w")] == lines[weight - 1].split()
            seen.add(bisect([40, 54], weight - 1))
    assert seen == {0, 1, 2}


@resumes_exactly
def test_ranks_filtering_and_a_resume_change_nothing(shards, tmp_path):
    flags = f"{SMOOTHED} {write_weights(tmp_path, 54)} --corpus-weights train1=3 --max-update 7"
    flags += " --upsample-primary 2 --max-source-positions 8 --skip-invalid-size-inputs-valid-test"
    flags += " --report-by-corpus --save-interval-updates 2 --lr 0.01"
    one = train(shards, tmp_path / "one", f"{flags} --update-freq 2")
    assert "samples have invalid sizes" in one.log
    train(shards, tmp_path, flags, ranks=2, kill_at=3, check=False, die_together=True)
    two = train(shards, tmp_path, f"{flags} --num-workers 1", ranks=2)
    assert_ranks_agree(two)
    assert_same_weights(two.weights, one.weights)
    for key in ("nll_loss_train", "nll_loss_train1"):
        assert two.column(key, "train") == pytest.approx(one.column(key, "train"), abs=1.1e-3)
    assert two.column("nll_loss_valid", "valid") == two.column("nll_loss", "valid")


def test_data_that_is_loaded_again_is_marked_and_the_old_is_freed(data):
    flags = f"{TRANSFORMER} {SMOOTHED} {TWO_VIEWS} --corpus-weights train=3 --report-by-corpus"
    task, model, criterion, _ = build(data, flags)
    old = weakref.ref(task.dataset("train"))
    task.load_dataset("train", epoch=2)
    assert old() is None
    batch = task.dataset("train").collater([task.dataset("train")[7]])
    log = logged(criterion, criterion(model, batch)[2])
    assert criterion.corpora.weights(batch) == 3 and log["nll_loss_train"] == log["nll_loss"]


def test_shards_load_without_upsampling(shards, tmp_path):
    fit = partial(train, shards, tmp_path, "--max-epoch 1 --batch-size 54 --no-save", user_dir=None)
    assert fit().column("bsz") == [54]
    assert "negative dimensions" in fit(env={SWITCH: "default-upsampling"}, check=False).log


def test_weights_of_two_double_the_gradient_in_half_precision(data, tmp_path):
    flags = f"{SMOOTHED} --fp16 --fp16-init-scale 1 --max-update 1 --no-save --disable-validation"
    plain, double = (
        train(data, tmp_path, f"{flags} {own}").records()[0]
        for own in ("", write_weights(tmp_path, 40, lambda _: 2))
    )
    assert double["gnorm"] == pytest.approx(2 * plain["gnorm"], rel=2e-3)
    assert double["nll_loss"] == plain["nll_loss"]


@pytest.mark.parametrize("flags", ["", "--lang-tok-replacing-bos-eos", "--virtual-epoch-size 50"])
@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_batch_that_mixes_languages(data, split, flags):
    flags = f"{MIXED} {SMOOTHED} {flags} --corpus-weights src-alt=0.25 --report-by-corpus"
    task, model, criterion, _ = build(data, flags)
    task.load_dataset(split) if split == "valid" else None
    dataset = task.dataset(split)
    items = [dataset[index] for index in range(0, len(dataset), 3)]
    batch = dataset.collater(items)
    plain = type(dataset).collater(dataset, items)
    torch.testing.assert_close({key: batch[key] for key in plain}, plain)

    # The decoder is told each row's language, which is how this test knows it.
    told = batch["net_input"]["prev_output_tokens"] == task.target_dictionary.index("__alt__")
    is_alt, live = told.any(1), batch["target"] != 1
    assert 0 < is_alt.sum() < len(is_alt)
    loss, _, log = criterion(model.train(split == "train"), batch)
    losses = partial(token_losses, model(**batch["net_input"])[0], batch["target"], ignore=1)
    weights = torch.where(is_alt & (split == "train"), 0.25, 1)
    assert_same_loss(loss, losses(0.1, "others").sum(1) @ weights, model)
    for name, rows in (("src-alt", is_alt), ("src-tgt", ~is_alt)):
        expected = losses()[rows].sum().item() / live[rows].sum().item() / math.log(2)
        assert logged(criterion, log)[f"nll_loss_{name}"] == pytest.approx(expected, abs=6e-4)


@pytest.mark.parametrize("task", MULTILINGUAL)
def test_each_pairs_log_is_exact_over_ranks_and_picks_the_best(data, tmp_path, task):
    flags = f"{SMOOTHED} --batch-size 9 --max-epoch 2 --lr 0.02 --report-by-corpus"
    flags += " --corpus-weights src-alt=0 --best-checkpoint-metric nll_loss_src-tgt"
    fit = partial(train, data / "multi", model=MULTILINGUAL[task])
    one, two = fit(tmp_path / "one", f"{flags} --update-freq 2"), fit(tmp_path, flags, ranks=2)
    assert_same_weights(two.weights, one.weights)
    keys = ("nll_loss_src-tgt", "nll_loss_src-alt")
    for tag in ("train_inner", "train", "valid"):
        for key in keys:
            assert two.column(key, tag) == pytest.approx(one.column(key, tag), abs=1.1e-3)
    learned, ignored = (two.column(key, "valid") for key in keys)
    # Both pairs have as many tokens.
    assert two.column("nll_loss", "valid")[1] == pytest.approx(
        (learned[1] + ignored[1]) / 2, abs=0.01
    )
    assert two.records("valid")[1]["best_nll_loss_src-tgt"] == min(learned)
    if task == "multilingual_translation":
        start = fit(tmp_path / "start", f"{flags} --max-update 1 --lr 0 --no-save").weights
        for pair, same in (("src-alt", True), ("src-tgt", False)):
            name = f"models.{pair}.decoder.layers.0.fc1.weight"
            assert two.weights[name].equal(start[name]) == same


def test_a_weight_that_fp16_cannot_hold(data, tmp_path):
    flags = f"{SMOOTHED} --fp16 --max-update 1 --no-save --disable-validation --lr 0"
    plain = train(data, tmp_path, f"{flags} --fp16-init-scale 1").records()[0]
    flags += f" --fp16-init-scale {2**24} {write_weights(tmp_path, 40, lambda _: 1e-8)}"
    assert train(data, tmp_path, flags).column("loss") == [
        pytest.approx(1e-8 * plain["loss"], 0.01)
    ]


def empty_the_first_batch():
    """As on a rank that has run out of batches after a validation."""
    from fairseq.trainer import Trainer

    train_step = Trainer.train_step

    def step(trainer, samples, **options):
        trainer.reset_dummy_batch(trainer.get_valid_iterator("valid").first_batch)
        return train_step(trainer, [{}, *samples], **options)

    Trainer.train_step = step


def test_a_dummy_batch_needs_no_weights(data, tmp_path):
    flags = f"{SMOOTHED} {write_weights(tmp_path, 40)} --max-update 2 --no-save"
    plain, dummy = (train(data, tmp_path, flags, prelude=x) for x in ([], [empty_the_first_batch]))
    assert_same_weights(dummy.weights, plain.weights)


def test_the_log_gives_the_weights_and_says_if_they_changed(data, tmp_path):
    def fit(updates, weigh):
        flags = f"{SMOOTHED} {write_weights(tmp_path, 40, weigh)} --max-update {updates}"
        return train(data, tmp_path, f"{flags} --disable-validation").log

    assert "40 sentence weights with the mean 1 " in fit(1, weight_of)
    assert "have changed" not in fit(2, weight_of)
    assert "weights have changed since the checkpoint" in fit(3, lambda line: weight_of(line + 1))


@pytest.mark.parametrize("kind", ["sentence", "corpus"])
@pytest.mark.sampled("sentence")
def test_resuming_without_the_weights_is_refused_unless_it_is_meant(data, tmp_path, kind):
    def fit(flags, **how):
        return train(data, tmp_path, f"{SMOOTHED} --disable-validation {flags}", **how)

    weights = write_weights(tmp_path, 40) if kind == "sentence" else "--corpus-weights train=2"
    fit(f"{weights} --max-update 1")
    refused = fit("--max-update 2 --reset-meters", check=False)
    assert f"--{kind}-weights is not given" in refused.log.splitlines()[-1]
    assert not refused.records()
    assert fit("--max-update 2 --reset-dataloader").column("num_updates") == [2]


def test_the_training_split_is_validated_unweighted(shards, tmp_path):
    flags = f"{SMOOTHED} {write_weights(tmp_path, 54)} --corpus-weights train1=0.3 --max-update 1"
    flags += " --label-smoothing 0 --valid-subset valid,train"
    (record,) = train(shards, tmp_path, flags).records("train")[:1]
    assert record["loss"] == record["nll_loss"]
    flags = f"--task translation --cpu --batch-size 8 --user-dir {USER_DIR} --log-format json"
    flags += f" --path {tmp_path}/checkpoint_last.pt --valid-subset train"
    record = run("validate", f"{shards} {flags}").records("train")[-1]
    assert record["loss"] == record["nll_loss"]


def test_rows_that_only_fill_a_batch_have_no_weight(data, tmp_path):
    flags = f"--criterion fused_cross_entropy {write_weights(tmp_path, 40)} --batch-size 16"
    fit = partial(train, data / "lm", tmp_path, model=f"{LANGUAGE_MODEL} --max-epoch 1 --no-save")
    assert_same_weights(fit(f"{flags} --pad-to-fixed-bsz").weights, fit(flags).weights)


def test_a_short_validation_set_counts_each_line_once(data, tmp_path):
    folder = shutil.copytree(data / "multi", tmp_path / "multi")
    for path in folder.glob("test.src-alt.*"):
        shutil.copy(path, folder / path.name.replace("test", "valid"))
    flags = f"{MULTILINGUAL['multilingual_translation']} {SMOOTHED} --report-by-corpus"
    limits = "--max-source-positions 64 --max-target-positions 64"
    task, model, criterion, _ = build(tmp_path, f"{flags} {limits}", sentences=0)
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    batch = dataset.collater([dataset[index] for index in dataset.ordered_indices()])["src-alt"]
    own, model = dataset.datasets["src-alt"], model.models["src-alt"].eval()
    once = own.collater([own[index] for index in range(len(own))])
    assert (len(once["id"]), len(batch["id"])) == (4, 14)
    filled, exact = (logged(criterion, criterion(model, x)[2]) for x in (batch, once))
    assert filled["nll_loss_src-alt"] == exact["nll_loss"] != filled["nll_loss"]


def test_validation_needs_no_weights_file(data, tmp_path):
    train(
        data,
        tmp_path,
        f"{SMOOTHED} {write_weights(tmp_path, 40)} --max-update 1 --report-by-corpus",
    )
    (tmp_path / "weights.txt").unlink()
    flags = f"--task translation --cpu --batch-size 8 --user-dir {USER_DIR} --log-format json"
    record = run("validate", f"{data} --path {tmp_path}/checkpoint_last.pt {flags}").records(
        "valid"
    )[-1]
    assert record["nll_loss_valid"] == record["nll_loss"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n" * 39, "line 40: the file has 39 weights, but train has 40 lines"),
        ("1\n" * 42, "line 41: the file has 42 weights"),
        *(
            (f"1\n1\n{bad}\n", f"line 3: .* got '{bad}'")
            for bad in ("-1", "nan", "inf", "1e39", "0,5")
        ),
        ("1\n\n1\n", "line 2: it is empty"),
        ("0\n" * 40, "every weight in .* is 0"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_line(data, tmp_path, text, message):
    (tmp_path / "weights.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        build(data, f"{TRANSFORMER} {SMOOTHED} --sentence-weights {tmp_path}/weights.txt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_a_spreadsheet_saves_it(data, tmp_path, encoding):
    text = "".join(f" {weight_of(line):E}\t\r\n" for line in range(40)) + "\r\n"
    (tmp_path / "w.txt").write_text(text, encoding=encoding, newline="")
    *_, criterion, sample = build(
        data, f"{TRANSFORMER} {SMOOTHED} --sentence-weights {tmp_path}/w.txt"
    )
    assert criterion.corpora.weights(sample).equal(weight_of(sample["id"]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LANGUAGE_MODEL} --sample-break-mode none --sentence-weights w", "block of several"),
        (f"{LANGUAGE_MODEL} --report-by-corpus", "needs the shards or language pairs"),
        (
            f"{MIXED} --corpus-weights de-en=1",
            "'de-en', but the training data has src-tgt, src-alt",
        ),
        (f"{TRANSFORMER} --corpus-weights train1=1", "'train1', but the training data has train$"),
        (f"{TRANSFORMER} --corpus-weights train=-1", "the weight of 'train' must be finite and at"),
        (f"{TRANSFORMER} --corpus-weights train=0", "every weight in --corpus-weights is 0"),
    ],
    ids=range(6),
)
def test_what_cannot_work_is_refused(data, flags, message):
    with pytest.raises(ValueError, match=message):
        build(data, f"{SMOOTHED} {flags}")


def test_rotating_data_folders_are_refused(data):
    args = models.parsed(data, f"{TRANSFORMER} {SMOOTHED} --sentence-weights w")
    args = type(args)(**{**vars(args), "data": f"{data}:{data}"})
    with pytest.raises(ValueError, match="its data folders take turns"):
        tasks.setup_task(args).build_criterion(args)


def test_a_task_that_has_such_a_flag_keeps_it(data, monkeypatch):
    task_class = tasks.get_task("translation")
    add_args = task_class.add_args

    def add_more(parser):
        add_args(parser)
        parser.add_argument("--sentence-weights", type=int)

    monkeypatch.setattr(task_class, "add_args", add_more)
    words = [str(data), *f"{TRANSFORMER} {SMOOTHED} --sentence-weights 3".split()]
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    task = tasks.setup_task(args)
    task.args = args  # as a task of the older kind has
    criterion = task.build_criterion(args)
    task.load_dataset("train")
    assert not criterion.data_flags
