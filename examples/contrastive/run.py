"""Train a dual encoder on parallel text, and report recall@1 among the test pairs."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

from examples.commands import read_records, run, show_progress
from examples.translation.corpus import Corpus, read_corpus
from examples.translation.pipeline import preprocess
from fairseq_ext.files import InputError

KEYS = ("accuracy_a_to_b", "accuracy_b_to_a")


def train_and_test(corpus: Corpus, work: Path, epochs: int = 6) -> list[float]:
    data = preprocess(corpus, work, "--nwordssrc 12000 --nwordstgt 8000")
    shutil.rmtree(work / "model", ignore_errors=True)
    common = (
        data,
        "--user-dir",
        Path(__file__).parent,
        "--task translation --log-format json --num-workers 0",
    )
    run(
        "fairseq-train",
        *common,
        "--criterion contrastive --arch dual_encoder --batch-size 512",
        "--optimizer fused_adam --lr 0.02",
        *("--max-epoch", epochs, "--no-epoch-checkpoints --save-dir", work / "model"),
        log=work / "train.log",
        on_record=show_progress("loss", *KEYS),
    )
    # One batch holds the whole test set, so every other sentence is a negative.
    log = run(
        "fairseq-validate",
        *common,
        *("--path", work / "model/checkpoint_last.pt", "--batch-size", len(corpus["test"])),
        "--valid-subset test --required-batch-size-multiple 1 --distributed-world-size 1",
        log=work / "test.log",
    )
    return [read_records(log, "test")[-1][key] for key in KEYS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has {train,valid,test}.{SRC,TGT}")
    parser.add_argument("--src", default="de")
    parser.add_argument("--tgt", default="en")
    parser.add_argument("--encoding", help="the files' encoding, if it cannot be detected")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where runs are kept")
    args = parser.parse_args()
    try:
        corpus = read_corpus(args.data, args.src, args.tgt, args.encoding)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    args.runs.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix="retrieval-", dir=args.runs))
    there, back = train_and_test(corpus, work, args.epochs)
    print(
        f"recall@1 among {len(corpus['test'])} pairs: {args.src} to {args.tgt} {there:.1f}%, "
        f"{args.tgt} to {args.src} {back:.1f}%"
    )


if __name__ == "__main__":
    main()
