"""Real Hugging Face models, imported and exported. They are downloaded on first use."""

from __future__ import annotations

import csv
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.classification import rows_of
from benchmarks.report import table
from benchmarks.training import WORK
from examples.classification.run import prepare_and_train
from examples.commands import run

BART = "facebook/bart-large-cnn"
MODELS = ("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", BART)
TEXTS = [
    "The river rose overnight, and by morning the council had closed both bridges into the town.",
    "Die Brücke bleibt bis Freitag gesperrt; Fußgänger nehmen die Fähre. Ça coûte 5 €.",
    "Мост закрыт до пятницы. Αυτή η γέφυρα είναι κλειστή.",
    "橋は金曜日まで閉鎖されています。다리는 금요일까지 폐쇄됩니다 😀",
    "الجسر مغلق حتى يوم الجمعة. पुल शुक्रवार तक बंद है। สะพานปิด 𐎀𐎁",
]


def imported(name: str) -> Path:
    folder = WORK / name.partition("/")[2]
    if not folder.exists():
        run("fairseq-ext", "import-hf", name, "--output", folder, log=WORK / "import.log")
    return folder


def _gap(logits: list[Tensor], expected: list[Tensor]) -> str:
    pairs = zip(logits, expected, strict=True)
    return f"{max((a - b).abs().max() / b.abs().max() for a, b in pairs):.0e}"


def _hugging_face(name: str | Path, ids: list[Tensor]) -> tuple[Any, list[Tensor]]:
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_pretrained(name).eval()
    return model, [model(one).logits for one in ids]


@torch.inference_mode()
def _row(name: str, questions: list[str]) -> list[str]:
    from fairseq.models.bart import BARTModel
    from fairseq.models.roberta import RobertaModel
    from transformers import AutoTokenizer

    from fairseq_ext.tools.classification.tokenisers import hugging_face_tokeniser

    folder, exported = imported(name), WORK / "exported"
    shutil.rmtree(exported, ignore_errors=True)
    run(
        "fairseq-ext",
        "export-hf",
        folder / "model.pt",
        "--output",
        exported,
        log=WORK / "export.log",
    )
    texts, tokeniser = TEXTS + questions, AutoTokenizer.from_pretrained(name)
    wanted = tokeniser(texts).input_ids
    ids = [torch.tensor([row]) for row in wanted[: len(TEXTS)]]
    back = _hugging_face(exported, ids)[1]
    theirs, expected = _hugging_face(name, ids)
    tokenise = hugging_face_tokeniser(folder, theirs.config.vocab_size)
    same = sum([0, *a, 2] == b for a, b in zip(tokenise(texts), wanted, strict=True))
    greedy = ""
    if name == BART:
        search = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "max_length": 42}
        outputs = [theirs.generate(one, **search)[0, 1:].tolist() for one in ids]
        del theirs
        ours = BARTModel.from_pretrained(str(folder)).eval()
        logits = [ours.model(one, None, one.roll(1))[0] for one in ids]
        found = (ours.generate([one[0]], beam=1, max_len_b=40)[0][0]["tokens"] for one in ids)
        alike = sum(a.tolist() == b for a, b in zip(found, outputs, strict=True))
        greedy = f"{alike} of {len(ids)}"
    else:
        ours = RobertaModel.from_pretrained(str(folder), bpe=None).eval()
        logits = [ours.model(one)[0] for one in ids]
    return [name, f"{same} of {len(texts)}", _gap(logits, expected), _gap(back, expected), greedy]


def agreement(banking77: Path) -> str:
    questions = [row.texts[0] for row in rows_of(banking77, "test")]
    header = [
        "Model",
        "Same token ids",
        "Logits, imported",
        "Logits, exported",
        "Same greedy output",
    ]
    return table(header, [_row(name, questions) for name in MODELS])


def exported_classifiers(banking77: Path) -> str:
    from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

    from fairseq_ext.tools.classification.predict import predict

    work, name = WORK / "exported-classifier", MODELS[1]
    shutil.rmtree(work, ignore_errors=True)
    AutoModelForMaskedLM.from_pretrained(name, num_hidden_layers=2).save_pretrained(work / "cut")
    AutoTokenizer.from_pretrained(name).save_pretrained(work / "cut")
    run(
        "fairseq-ext", "import-hf", work / "cut", "--output", work / "base", log=work / "import.log"
    )
    # Not through our reader, which trims the cells.
    with (banking77 / "test.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    train, rows = rows_of(banking77, "train"), []
    for title, base, flags in (
        ("from scratch, R3F", None, "--max-update 300"),
        (
            "xlm-roberta-base cut to 2 layers, R4F",
            work / "base",
            "--spectral-norm-classification-head --batch-size 64 --lr 3e-4 --warmup-updates 5 "
            "--max-update 40 --no-save-optimizer-state",
        ),
    ):
        folder = work / ("tuned" if base else "scratch")
        splits: Any = {"train": train, "valid": train[::100]}
        last = (
            prepare_and_train(splits, folder, pretrained=base, flags=flags) / "checkpoint_last.pt"
        )
        run("fairseq-ext", "export-hf", last, "--output", folder / "hf", log=folder / "export.log")
        summary = predict(last, banking77 / "test.csv", folder / "out.tsv", progress=False)
        ours = (folder / "out.tsv").read_text().splitlines()[1:]
        theirs = pipeline("text-classification", str(folder / "hf"))(texts, batch_size=32)
        same = sum(a == b["label"] for a, b in zip(ours, theirs, strict=True))
        accuracy = f"{summary.metrics['accuracy']:.1f}"
        rows.append([title, f"{same} of {len(texts)}", len(set(ours)), accuracy])
    return table(["Classifier", "Same label", "Different labels given", "Accuracy"], rows)
