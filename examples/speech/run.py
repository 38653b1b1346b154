"""From a Hugging Face recogniser to a WER, through fine-tuning with CR-CTC, and back."""

from __future__ import annotations

import argparse
import csv
import re
import shlex
from pathlib import Path

import soundfile

from examples.commands import run, show_progress


def read_transcripts(folder: Path) -> list[tuple[Path, str]]:
    """From files named `*transcription`, whose lines are `the words (clip)`, as in CMU Sphinx."""
    clips = []
    for listing in sorted(folder.rglob("*transcription")):
        for text, name in re.findall(r"(.*)\((\S+)\)\s*$", listing.read_text(), re.MULTILINE):
            if (path := listing.with_name(f"{name}.wav")).exists():
                clips.append((path, re.sub("</?s>", "", text)))
    return clips


def write_table(path: Path, clips: list[tuple[Path, str]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "sentence"), *clips])
    return path


def transcribe(checkpoint: Path, manifest: Path, output: Path) -> list[str]:
    words = ("transcribe", checkpoint, "--input", manifest, "--output", output)
    print(" ", run("fairseq-ext", *words, log=output.with_suffix(".log")).splitlines()[-2])
    with output.open(encoding="utf-8", newline="") as file:
        return [row["text"] for row in csv.DictReader(file, delimiter="\t")]


def transcribe_with_transformers(folder: Path, paths: list[Path]) -> list[str]:
    import torch
    from transformers import AutoModelForCTC, AutoProcessor

    model, processor = (x.from_pretrained(folder) for x in (AutoModelForCTC, AutoProcessor))
    texts = []
    for samples, rate in map(soundfile.read, paths):
        with torch.no_grad():
            logits = model(**processor(samples, sampling_rate=rate, return_tensors="pt")).logits
        texts.append(processor.decode(logits[0].argmax(-1)))
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audio", type=Path, default=Path("/usr/share/pocketsphinx/test/data"))
    parser.add_argument("--output", type=Path, required=True, help="a new folder to work in")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--max-update", type=int, default=10)
    args, overrides = parser.parse_known_args()
    work, root = args.output.resolve(), args.audio.resolve()
    if work.exists() and any(work.iterdir()):
        parser.error(f"{work} is not empty; choose a new folder")
    if len(clips := read_transcripts(root)) < 2:
        parser.error(f"{root} has too few transcribed clips; install pocketsphinx-testdata")

    imported, data, exported = work / "imported", work / "data", work / "exported"
    words = ("import-hf", shlex.quote(args.model), "--output", imported)
    run("fairseq-ext", *words, log=work / "import.log")
    run(
        "fairseq-ext",
        *("prepare --audio-column path --pretrained", imported, "--output", data),
        *("--train", write_table(work / "train.csv", clips[1::2])),
        *("--valid", write_table(work / "valid.csv", clips[::2])),
        log=work / "prepare.log",
    )
    transcribe(imported / "model.pt", data / "valid.tsv", work / "before.tsv")

    from transformers import AutoFeatureExtractor

    settings = {
        "hydra.run.dir": work,
        "task.data": data,
        "task.normalize": AutoFeatureExtractor.from_pretrained(args.model).do_normalize,
        # The first gives the encoder, and the second the trained CTC head too.
        "model.w2v_path": imported / "model.pt",
        "checkpoint.finetune_from_model": imported / "model.pt",
        "checkpoint.save_dir": work / "checkpoints",
        "criterion.loss_terms": "cr_ctc",
        "+criterion.cr_ctc_warmup": args.max_update // 2,
        "model.mask_prob": 0.25,
        "model.freeze_finetune_updates": 0,
        "optimization.max_update": args.max_update,
        "optimization.lr": "[1e-5]",
        "dataset.max_tokens": 120000,
        "dataset.batch_size_valid": 1,
        "dataset.validate_interval": args.max_update,
        "checkpoint.save_interval": args.max_update,
        "dataset.num_workers": 0,
        "common.log_format": "json",
        "common.log_interval": 2,
    }
    run(
        "fairseq-hydra-train",
        "--config-name fused_ctc",
        shlex.join([*(f"{key}={value}" for key, value in settings.items()), *overrides]),
        log=work / "train.log",
        on_record=show_progress("loss", "cr_ctc_kl", "wer"),
    )
    checkpoint = work / "checkpoints" / "checkpoint_last.pt"
    ours = transcribe(checkpoint, data / "valid.tsv", work / "after.tsv")
    run("fairseq-ext", "export-hf", checkpoint, "--output", exported, log=work / "export.log")
    theirs = transcribe_with_transformers(exported, [path for path, _ in clips[::2]])
    if theirs != ours:
        raise SystemExit(f"transformers' transcripts differ:\n{theirs}\n{ours}")
    print(f"transformers gives the same {len(ours)} transcripts, which are in {work}/after.tsv")


if __name__ == "__main__":
    main()
