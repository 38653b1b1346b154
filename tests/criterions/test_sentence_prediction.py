import pytest
import torch
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics

from fairseq_ext import predict
from fairseq_ext.tools.classification.prepare import prepare
from tests.criterions.test_r3f import observed
from tests.support.commands import assert_ranks_agree, assert_same_weights
from tests.support.models import assert_same_loss, build, logged
from tests.support.references import symmetric, token_losses
from tests.support.tables import CLASSIFIER, labelled_rows, train_classifier, write_csv

OURS = f"{CLASSIFIER} --num-classes 3 --criterion sentence_prediction_r3f"
LEARN = "--optimizer adam --lr 0.01"


def logits_of(model, sample):
    return model(**sample["net_input"], classification_head_name="sentence_classification_head")[0]


def test_lambda_zero_is_the_stock_criterion(tables):
    _, model, criterion, sample = build(tables / "data", f"{OURS} --r3f-lambda 0")
    stock = build(tables / "data", OURS.removesuffix("_r3f")).criterion
    assert_same_loss(criterion(model, sample)[0], stock(model, sample)[0], model)


@pytest.mark.parametrize("weights", ["'very good=3,0=0.5'", "balanced"])
def test_matches_the_plain_formula(tables, weights):
    flags = (
        "--eps 0.5 --r3f-lambda 50 --label-smoothing 0.1 --focal-gamma 0.5 --class-weights "
        f"{weights}"
    )
    _, model, criterion, sample = build(tables / "data", f"{OURS} {flags}", sentences=12)
    torch.nn.init.normal_(model.classification_heads.sentence_classification_head.out_proj.weight)
    embedding = model.encoder.sentence_encoder.embed_tokens
    (loss, size, _), (noise,) = observed(criterion, model, sample, embedding)
    clean, target = logits_of(model, sample), sample["target"].flatten()
    with embedding.register_forward_hook(lambda _, __, output: output.detach() + noise[1::2]):
        noised = logits_of(model, sample)
    labels = [label for _, label in labelled_rows(100, 100)]
    balanced = [100 / 3 / labels.count(name) for name in ("1", "0", "very good")]
    by_class = torch.tensor(balanced if weights == "balanced" else [1, 0.5, 3])
    focal = (1 - clean.softmax(-1)[range(12), target]) ** 0.5
    expected = by_class[target] * focal * token_losses(clean, target, 0.1, "others")
    assert size == 12
    assert_same_loss(loss, (expected + 50 * symmetric(clean, noised)).sum(), model, 1e-3)


def predictions(checkpoint, table):
    predict(checkpoint, table, table.with_suffix(".out"), progress=False)
    return table.with_suffix(".out").read_text().splitlines()[1:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_metrics_equal_scikit_learn_and_pick_the_best_checkpoint(tables, tmp_path, ranks):
    best = "--best-checkpoint-metric f1 --maximize-best-checkpoint-metric --positive-label 0"
    run = train_classifier(tables / "data", tmp_path, f"{LEARN} --max-epoch 6 {best}", ranks=ranks)
    assert len(set(run.column("f1", "valid"))) > 1
    logged = max(reversed(run.records("valid")), key=lambda record: record["f1"])
    predicted = predictions(tmp_path / "checkpoint_best.pt", tables / "valid.csv")
    actual = [label for _, label in labelled_rows(37, 37)]
    expected = {
        "accuracy": 100 * metrics.accuracy_score(actual, predicted),
        "f1": 100 * metrics.f1_score(actual, predicted, labels=["0"], average="macro"),
        "f1_macro": 100 * metrics.f1_score(actual, predicted, average="macro"),
        "mcc": metrics.matthews_corrcoef(actual, predicted),
    }
    assert {key: logged[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_regression_on_pairs_equals_scipy(tmp_path, ranks):
    rows = [
        (f"w{n % 7}", text, n % 7 / 2 - len(label))
        for n, (text, label) in enumerate(labelled_rows(41, 0))
    ]
    table = write_csv(tmp_path / "rows.csv", rows, ("text_a", "text_b", "score"))
    prepare({"train": table, "valid": table}, tmp_path / "data", regression=True)
    flags = f"{LEARN} --max-epoch 3 --regression-target --num-classes 1 --eps 0.1"
    run = train_classifier(tmp_path / "data", tmp_path, flags, ranks=ranks)
    predicted = [float(x) for x in predictions(tmp_path / "checkpoint_last.pt", table)]
    actual = [row[2] for row in rows]
    expected = {
        "pearson": pearsonr(actual, predicted)[0],
        "mse": metrics.mean_squared_error(actual, predicted),
    }
    assert {key: run.column(key, "valid")[-1] for key in expected} == pytest.approx(
        expected, abs=2e-4
    )
    assert predict(tmp_path / "checkpoint_last.pt", table, tmp_path / "o").metrics == pytest.approx(
        expected
    )
    assert max(run.column("symm_kl")) > 0

    flags += " --max-epoch 4 --report-pearson-and-spearman --best-checkpoint-metric spearman"
    record = train_classifier(tmp_path / "data", tmp_path, flags, ranks=ranks).records("valid")[-1]
    predicted = [float(x) for x in predictions(tmp_path / "checkpoint_last.pt", table)]
    both = [100 * score(actual, predicted)[0] for score in (pearsonr, spearmanr)]
    found = [record[key] for key in ("pearson", "spearman", "pearson_and_spearman")]
    assert found == pytest.approx([*both, sum(both) / 2], abs=2e-2)


def test_the_glue_keys_of_fairseqs_main_branch(tables):
    flags = f"{OURS} --report-mcc --report-acc-and-f1 --positive-label 0"
    _, model, criterion, sample = build(tables / "data", flags, sentences=30)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    shown = logged(criterion, criterion(model.eval(), sample)[2])
    rows = sample["target"].flatten(), logits_of(model, sample).argmax(-1)
    f1 = metrics.f1_score(*rows, labels=[1], average="macro")
    expected = [metrics.matthews_corrcoef(*rows), f1, (f1 + metrics.accuracy_score(*rows)) / 2]
    assert all(expected)
    assert [shown[key] / 100 for key in ("mcc", "f1", "acc_and_f1")] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp"])
def test_two_ranks_equal_one_process(tables, tmp_path, backend):
    flags = "--max-epoch 1 --eps 0.1 --no-save"
    ranks = train_classifier(tables / "data", tmp_path, f"{flags} --ddp-backend {backend}", ranks=2)
    assert_ranks_agree(ranks)
    assert_same_weights(
        ranks.weights,
        train_classifier(tables / "data", tmp_path, f"{flags} --update-freq 2").weights,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positive-label spam", r"'spam', which is not a label \(labels: 1, 0, very good\)"),
        ("--class-weights 0=-1", "the weight of '0' must be finite and at least 0"),
        ("--class-weights 1,2,3", "name=value pairs"),
        ("--num-classes 2", "--num-classes is 2, but .* has 3 labels"),
        ("--report-pearson-and-spearman", "needs --regression-target"),
        ("--report-acc-and-f1", "needs two classes, or a --positive-label"),
        ("--regression-target --report-mcc", "--report-mcc is for classes"),
        ("--regression-target --focal-gamma 2", "--focal-gamma is for classes"),
    ],
)
def test_bad_flags_are_named(tables, flags, message):
    with pytest.raises(ValueError, match=message):
        build(tables / "data", f"{OURS} {flags}")
