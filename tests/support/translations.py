"""A corpus that a tiny model half learns, in subwords, and each kind of task that generates it."""

import random
import shutil

import numpy as np
from fairseq import options
from fairseq_cli import preprocess

from tests.support.commands import DECODER, ENCODER, TRANSFORMER
from tests.support.models import MULTILINGUAL, SPEECH

WORDS = {
    "src": ["ka", "lo", "mi", "nu", "pe", "ro"],
    "tgt": ["one", "tw@@ o", "thr@@ ee", "four", "fi@@ ve", "six"],
    "alt": ["▁ein s", "▁zwei", "▁dr ei", "▁vier", "▁fü nf", "▁sechs"],
}
JOINING = {"tgt": "subword_nmt", "alt": "sentencepiece"}
LINES = {"tgt": {"train": 60, "valid": 13}, "alt": {"train": 45, "valid": 5}}
MIXED = MULTILINGUAL["translation_multi_simple_epoch"]
# The folder, and the flags.
TASKS = {
    "translation": ("apart", f"{TRANSFORMER} -s src -t tgt"),
    "round-robin": ("apart", f"{MULTILINGUAL['multilingual_translation']} --decoder-langtok"),
    "prefix": ("joined", MIXED),
    "start-tag": ("joined", f"{MIXED} --lang-tok-replacing-bos-eos"),
    "mbart": (
        "joined",
        "--task translation_from_pretrained_bart --langs src,tgt -s src -t tgt "
        f"--arch mbart_base {ENCODER} {DECODER}",
    ),
    "speech": ("speech", f"{SPEECH} --ignore-prefix-size 1"),
}
LEARN = "--optimizer adam --lr 0.01 --criterion fused_label_smoothed_cross_entropy"


def _binarise(flags):
    preprocess.main(options.get_preprocessing_parser().parse_args(flags.split()))


def _write_text(folder, language, words):
    generator = random.Random(language)
    for split, count in LINES[language].items():
        rows = [generator.choices(range(6), k=generator.randint(3, 7)) for _ in range(count)]
        for side, own in (("src", WORDS["src"]), (language, words)):
            lines = [" ".join(own[word] for word in sorted(row)) for row in rows]
            lines[1] += " unheard" * (split == "valid" and side != "src")
            (folder / f"{split}.{language}.{side}").write_text("\n".join(lines) + "\n")


def _write_speech(text, folder):
    folder.mkdir()
    tags = "<lang:tgt> 1\n<lang:alt> 1\n"
    (folder / "dict.txt").write_text((text / "dict.tgt.txt").read_text() + tags)
    (folder / "config.yaml").write_text(
        "vocab_filename: dict.txt\ninput_feat_per_channel: 6\nprepend_tgt_lang_tag: true\n"
    )
    sounds = np.random.default_rng(0).normal(size=(6, 8, 6)).astype(np.float32)
    for split in LINES["tgt"]:
        rows = ["id\taudio\tn_frames\ttgt_text\ttgt_lang"]
        sides = ((text / f"{split}.tgt.{x}").read_text().splitlines() for x in ("src", "tgt"))
        for number, (source, target) in enumerate(zip(*sides)):
            frames = np.concatenate([sounds[WORDS["src"].index(x)] for x in source.split()])
            np.save(path := folder / f"{split}-{number}.npy", frames)
            rows.append(f"{number}\t{path}\t{len(frames)}\t{target}\t{('tgt', 'alt')[number % 2]}")
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")


def write_translations(root):
    """In `apart`, each language has its own dictionary and marks; in `joined`, one serves all."""
    for name in ("apart", "joined"):
        (folder := root / name).mkdir()
        shared = WORDS["tgt"][::-1] if name == "joined" else None
        words = {"src": WORDS["src"], "tgt": WORDS["tgt"], "alt": shared or WORDS["alt"]}
        for language, own in words.items():
            known = " ".join(WORDS["src"] + WORDS["tgt"] if shared else own).split()
            (folder / f"dict.{language}.txt").write_text("".join(f"{x} 1\n" for x in known))
        for language in LINES:
            _write_text(folder, language, words[language])
            _binarise(
                f"-s src -t {language} --trainpref {folder}/train.{language} --validpref "
                f"{folder}/valid.{language} --srcdict {folder}/dict.src.txt --tgtdict "
                f"{folder}/dict.{language}.txt --destdir {folder}/{language}"
            )
            for path in (folder / language).glob("*.src-*"):
                shutil.move(path, folder)
            for split in LINES[language]:
                stem = f"{split}.src-{language}.{language}"
                shutil.copy(folder / f"{split}.{language}.{language}", folder / stem)
    _write_speech(root / "apart", root / "speech")
    return root
