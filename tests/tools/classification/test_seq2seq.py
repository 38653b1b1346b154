import pytest
import transformers
from fairseq.data.data_utils import load_indexed_dataset

from fairseq_ext.cli import main
from fairseq_ext.tools.conversion.export_hf import export_hf
from tests.support.commands import NO_CASE, execute, run
from tests.support.tables import write_csv

ROWS = [(" ".join(word * 3), f"{word} größe\n€") for word in "abcabcabcbca"]


def prepare(capsys, folder, rows, *flags):
    table = write_csv(folder / "t.csv", rows, ("text", "summary"))
    words = ["--train", table, "--valid", table, "--output", folder / "my data", *flags]
    code = main(["prepare", "--target-column", "summary", *map(str, words)])
    return code, capsys.readouterr()


@pytest.mark.sampled(NO_CASE)
def test_the_printed_commands_train_and_generate_what_the_export_does(pretrained, tmp_path, capsys):
    source, imported = pretrained("bart")
    texts = [text for text, _ in ROWS]
    unseen = write_csv(tmp_path / "new.csv", [[text] for text in texts], ["text"])
    _, printed = prepare(capsys, tmp_path, ROWS, "--pretrained", imported, "--test", unseen)
    tokeniser = transformers.AutoTokenizer.from_pretrained(source)
    stored = load_indexed_dataset(f"{tmp_path}/my data/train.source-target.source")
    assert [ids.tolist() for ids in stored] == tokeniser(texts).input_ids

    training, generation = printed.out.replace("\\\n", " ").split("\n\n")
    flags = "--lr 0.01 --adam-betas 0.9,0.95 --label-smoothing 0 --dropout 0"
    flags += " --batch-size 12 --required-batch-size-multiple 1"
    flags += " --num-workers 0 --validate-interval 200 --save-interval 200 --log-format json"
    trained = run("train", f"{training.removeprefix('fairseq-train')} {flags}")
    assert trained.column("symm_kl", "train")[-1] is not None
    (tmp_path / "generate.sh").write_text(generation)
    shell = f"""python -c "import os; os.system('sh {tmp_path}/generate.sh 2>/dev/null')" """
    expected = [summary.replace("\n", " ") for _, summary in ROWS]
    assert execute(shell).stdout.splitlines() == expected

    export_hf(tmp_path / "my data-checkpoints/checkpoint_best.pt", tmp_path / "exported")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "exported")
    tokeniser = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    generated = model.generate(**tokeniser(texts, padding=True, return_tensors="pt"))
    assert tokeniser.batch_decode(generated, skip_special_tokens=True) == expected


def test_a_long_text_is_cut_with_a_warning(pretrained, tmp_path, capsys, caplog):
    prepare(capsys, tmp_path, [("x y " * 99, "z")], "--pretrained", pretrained("bart")[1])
    (ids,) = load_indexed_dataset(f"{tmp_path}/my data/train.source-target.source")
    assert (len(ids), ids[0], ids[-1]) == (64, 0, 2) and "1 texts of" in caplog.text


@pytest.mark.parametrize(
    ("kind", "rows", "flags", "message"),
    [
        ("roberta", ROWS, [], "needs a BART as --pretrained"),
        ("bart", [("a", "b"), ("c", "")], [], "line 3: the target is empty"),
        ("bart", ROWS, ["--regression"], "neither --label-column nor --regression"),
        ("bart", ROWS, ["--target-column", "title"], "no target column named title"),
    ],
)
def test_bad_input_leaves_nothing(pretrained, tmp_path, capsys, kind, rows, flags, message):
    code, printed = prepare(capsys, tmp_path, rows, "--pretrained", pretrained(kind)[1], *flags)
    assert code == 1 and message in printed.err and not (tmp_path / "my data").exists()
