"""A small labelled data set, in which one word of each text gives the label away."""

import csv
import random

from tests.support.commands import ENCODER, train

# The first is the most frequent, so that dictionary indices differ from the names.
LABELS = ("1", "0", "very good")
CLASSIFIER = (
    f"--task sentence_prediction --arch roberta {ENCODER} --dropout 0 --attention-dropout 0 "
    "--init-token 0 --separator-token 2 --max-positions 24 --shorten-method truncate"
)


def labelled_rows(count, seed):
    generator, rows = random.Random(seed), []
    for _ in range(count):
        kind = generator.choice([0, 0, 0, 1, 1, 2])
        words = [f"w{generator.randrange(20)}" for _ in range(generator.choice([1, 3, 8, 30]))]
        clue = kind if generator.random() < 0.8 else generator.randrange(3)
        rows.append((f"Clue{clue}, {' '.join(words)}", LABELS[kind]))
    return rows


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def train_classifier(data, folder, flags, **how):
    flags = f"--criterion sentence_prediction_r3f --num-classes 3 {flags}"
    return train(data, folder, flags, model=CLASSIFIER, **how)
