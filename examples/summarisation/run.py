"""From a table of texts and summaries to a Hugging Face model: BART, fine-tuned with R3F."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from statistics import fmean

from examples.commands import run, show_progress


def keep_layers(name: str, layers: int, folder: Path) -> Path:
    """The model with only its first layers, for a machine that cannot train the whole."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    sizes = {"encoder_layers": layers, "decoder_layers": layers}
    AutoModelForSeq2SeqLM.from_pretrained(name, **sizes).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def rouge(summaries: list[str], references: list[str]) -> dict[str, float]:
    """The mean F1 in percent, with stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    scores = [scorer.score(*pair) for pair in zip(references, summaries, strict=True)]
    return {name: 100 * fmean(x[name].fmeasure for x in scores) for name in scorer.rouge_types}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--valid", type=Path, required=True, help="these are summarised at the end")
    parser.add_argument("--output", type=Path, required=True, help="a new folder to work in")
    parser.add_argument("--model", default="facebook/bart-large-cnn")
    parser.add_argument("--layers", type=int, help="keep only this many on each side")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--target-column", default="summary")
    args, training_flags = parser.parse_known_args()
    work = args.output
    if work.exists() and any(work.iterdir()):
        parser.error(f"{work} is not empty; choose a new folder")

    model = keep_layers(args.model, args.layers, work / "cut") if args.layers else args.model
    pretrained, data = work / "pretrained", work / "data"
    run(
        "fairseq-ext",
        "import-hf",
        shlex.quote(str(model)),
        "--output",
        pretrained,
        log=work / "import.log",
    )
    columns = shlex.join(["--text-column", args.text_column, "--target-column", args.target_column])
    printed = run(
        "fairseq-ext",
        *("prepare --train", args.train, "--valid", args.valid, columns),
        *("--pretrained", pretrained, "--output", data),
        log=work / "prepare.log",
    )
    training, generation = (
        printed[printed.index("fairseq-train ") :].replace("\\\n", " ").split("\n\n")
    )
    run(
        *training.split(maxsplit=1),
        f"--log-format json --log-interval 10 --num-workers 0 {shlex.join(training_flags)}",
        log=work / "train.log",
        on_record=show_progress("loss", "symm_kl"),
    )
    # The rest of the printed command picks the text out of the log, as is done below.
    log = run(*generation.rpartition("| grep")[0].split(maxsplit=1), log=work / "generate.log")
    outputs = [line[2:].split("\t", 2) for line in log.split("\n") if line.startswith("D-")]
    lines = [f"{text}\n" for _, _, text in sorted(outputs, key=lambda cells: int(cells[0]))]
    (work / "summaries.txt").write_text("".join(lines), encoding="utf-8")
    targets = [line[2:].split("\t", 1) for line in log.split("\n") if line.startswith("T-")]
    wanted = [text for _, text in sorted(targets, key=lambda cells: int(cells[0]))]
    print(" | ".join(f"{name} {score:.2f}" for name, score in rouge(lines, wanted).items()))
    checkpoint = work / "data-checkpoints" / "checkpoint_best.pt"
    run(
        "fairseq-ext",
        "export-hf",
        checkpoint,
        "--output",
        work / "exported",
        log=work / "export.log",
    )
    print(f"Wrote {len(lines)} summaries to {work / 'summaries.txt'}, and the model beside them.")


if __name__ == "__main__":
    main()
