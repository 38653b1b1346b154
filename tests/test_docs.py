"""The manual is true: its commands and snippets run, its links lead somewhere, its flags exist."""

import dataclasses
import importlib
import logging
import multiprocessing
import os
import random
import re
import runpy
import shlex
import shutil
import string
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY

from examples import commands
from fairseq_ext.compat.imports import Overlay
from fairseq_ext.criterions._term import TERMS
from fairseq_ext.testing import check_criterion
from tests.support.commands import NO_CASE, ROOT, USER_DIR, execute
from tests.support.models import MASKED_LM
from tests.support.processes import assert_success, launch

PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "criterions/*.md", "examples/*/README.md")
    for path in ROOT.glob(pattern)
)
OURS = sorted(
    name
    for name, cls in CRITERION_REGISTRY.items()
    if cls.__module__.startswith("fairseq_ext.") and not hasattr(cls, "fuses")
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@contextmanager
def forked(command, **_):
    """Starts an example's command without importing torch again."""
    (output, theirs), words = os.pipe(), [Path(command[0]).name, *command[1:]]

    def start():
        sys.stdout = sys.stderr = os.fdopen(theirs, "w", buffering=1, encoding="utf-8")
        logging.root.handlers[0].setStream(sys.stdout)
        run_program(words, ".")

    child, process = multiprocessing.Process(target=start), SimpleNamespace()
    child.start()
    os.close(theirs)
    with open(output, encoding="utf-8") as process.stdout:
        yield process
    child.join()
    process.returncode = child.exitcode


def run_program(words, folder):
    os.chdir(folder)
    if "examples.contrastive.run" not in words:  # a fork would register its model twice
        commands.subprocess = Overlay(subprocess, Popen=forked)
    if "-m" in words[:2]:
        sys.argv = words[words.index("-m") + 1 :]
        return runpy.run_module(sys.argv[0], run_name="__main__") and None
    sys.argv = words
    if words[0] == "fairseq-ext":
        sys.exit(importlib.import_module("fairseq_ext.cli").main())
    name = words[0].removeprefix("fairseq-").replace("-", "_")
    return importlib.import_module(f"fairseq_cli.{name}").cli_main()


def run_command(words, folder):
    """`torchrun` itself is tested elsewhere; here its ranks are started more cheaply."""
    ranks, env = 1, {}
    if words[0] == "torchrun":
        ranks = int(words[words.index("--nproc-per-node") + 1])
        words = (
            words[words.index("-m") :] if "-m" in words else words[words.index("--no-python") + 1 :]
        )
        env = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    assert_success(launch(run_program, words, folder, ranks=ranks, env=env))


def run_page(page, variables, folder):
    script = (
        "".join(blocks(page, "sh"))
        .replace("\\\n", " ")
        .replace("$(fairseq-ext user-dir)", str(USER_DIR))
    )
    for line in string.Template(script).substitute(variables).splitlines():
        words = shlex.split(line, comments=True)
        if not words:
            continue
        if words[0] == "make":
            assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        elif words[0] not in ("pip", "uv"):  # `make check-installs` runs these
            run_command(words, folder)
    return script


def test_from_a_noisy_corpus_to_a_checkpoint_chosen_by_chrf(tmp_path):
    generator = random.Random(0)
    for split, count in (("train", 1500), ("valid", 12)):
        sources = [" ".join(generator.sample("abcdefghijklmnop", 3)) for _ in range(count)]
        swapped = range(0, count * (split == "train"), 5)
        targets = [sources[i - 1 if i in swapped else i].upper() for i in range(count)]
        for side, lines in (("src", sources), ("tgt", targets)):
            (tmp_path / f"{split}.{side}").write_text("\n".join(lines) + "\n")
    flags = "-s src -t tgt --trainpref train --validpref valid --destdir bin"
    run_command(["fairseq-preprocess", *flags.split()], tmp_path)
    run_page("docs/generation.md", {"DATA": "bin", "OUT": "out", "UPDATES": 40}, tmp_path)
    weights = (tmp_path / "weights.txt").read_text().split()
    assert weights.count("0") == 300 and weights[::5].count("0") >= 240
    best, last = (
        torch.load(tmp_path / f"out/second/checkpoint_{x}.pt", weights_only=False)["extra_state"]
        for x in ("best", "last")
    )
    assert best["val_loss"] == last["best"] >= max(last["val_loss"], 20)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
@pytest.mark.sampled(r"\[README|docs/(?!gen)|examples/(custom|classif)|criterions/terms")
def test_commands_run(page, data, tables, teacher, pretrained, tmp_path, request):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = {
        "DATA": data,
        "TEXT": data.parent,
        "SRC": "src",
        "TGT": "tgt",
        "TABLES": tables,
        "CLASSES": 3,
        "BART": pretrained("bart")[0] if "$BART" in (ROOT / page).read_text() else None,
        "TEACHER": teacher,
        "OUT": tmp_path / "out",
        "UPDATES": 2,
    }
    variables["PREFERENCES"] = request.getfixturevalue("preferences")
    if "$ENCODER" in (ROOT / page).read_text():
        variables["ENCODER"] = request.getfixturevalue("recogniser")("wav2vec").split()[-1]
    if "$RECOGNISER" in (ROOT / page).read_text():
        variables["RECOGNISER"] = request.getfixturevalue("imported_ctc")[0]
        variables["AUDIO"] = write_sphinx_folder(data / "audio", tmp_path / "clips")
    script = run_page(page, variables, tmp_path)
    # `prepare --train` trains nothing; an example's `--train` does.
    if "train " in script.replace("prepare --train ", ""):
        assert list(tmp_path.glob("out*/**/checkpoint_last.pt")) or list(
            tmp_path.glob("out/*/.metadata")
        )
    if page == "docs/classification.md":
        assert_success(launch(run_snippets, page, tmp_path))


@pytest.mark.sampled(NO_CASE)
def test_from_recordings_to_transcripts(data, imported_ctc, tmp_path):
    (tmp_path / "steps.sh").write_text("".join(blocks("docs/speech.md", "bash")))
    audio = shutil.copytree(data / "audio", tmp_path / "audio")
    rows = "".join(f"{clip.name},Ä cab!\n" for clip in sorted(audio.glob("*.wav")))
    (audio / "clips.csv").write_text(f"path,sentence\n{rows}", encoding="utf-8")
    env = {"AUDIO": audio, "CLIPS": audio / "clips.csv", "RECOGNISER": imported_ctc[0]}
    env = {name: str(x) for name, x in {**env, "UPDATES": 2, "OUT": tmp_path / "out"}.items()}
    log = execute(f"{shutil.which('bash')} -e steps.sh", env=env, cwd=tmp_path).stdout
    assert len(list(tmp_path.glob("out/*/checkpoint_last.pt"))) == 2 and "\ncer " in log
    assert (tmp_path / "own/valid.ltr").read_text(encoding="utf-8") == "ä | c a b |\n"
    samples = [
        line.split()[1] for line in (tmp_path / "raw/train.tsv").read_text().splitlines()[1:]
    ]
    labels = [len(line.split()) for line in (tmp_path / "raw/train.km").read_text().splitlines()]
    assert labels == [int(count) // 160 - 2 for count in samples]


def write_sphinx_folder(audio, folder):
    folder.mkdir()
    for number in range(4):
        shutil.copy(audio / f"{number}train.wav", folder / f"{number}.wav")
    (folder / "transcription").write_text("".join(f"<s> ab c </s> ({n})\n" for n in range(4)))
    return folder


def run_snippets(page, folder):
    os.chdir(folder)
    exec("\n".join(blocks(page, "python")), {"__name__": __name__})


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p != "docs/classification.md"]
)
def test_snippets_run(page, tmp_path):
    assert_success(launch(run_snippets, page, tmp_path))


def poly(model, sample):
    live = sample["target"] != 1
    p = model(**sample["net_input"])[0][live].softmax(-1).gather(1, sample["target"][live][:, None])
    return (1 - p - p.log()).sum()


def train_the_manuals_criterion(folder):
    run_snippets("docs/own-criterion.md", folder)
    for model in (None, MASKED_LM):
        check_criterion("poly_loss", reference=poly, model=model)


def test_the_manuals_criterion_computes_its_formula_on_any_model(tmp_path):
    assert_success(launch(train_the_manuals_criterion, tmp_path))


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in map(anchor_of, headings)


def sections(page):
    """The text under each heading, by the link that leads to it from the catalogue."""
    parts = re.split(r"^#+ (.*)\n", (ROOT / "criterions" / page).read_text(), flags=re.MULTILINE)
    prefix = page.removeprefix("README.md")
    return {f"{prefix}#{anchor_of(h)}": x for h, x in zip(parts[1::2], parts[2::2], strict=True)}


def catalogue():
    terms = sections("terms.md")
    return {**sections("README.md"), **terms, "terms.md": "".join(terms.values())}


def flag_rows(text):
    return re.findall(r"^\| `--([\w-]+)` \| (\S+) \|", text, re.MULTILINE)


def all_flag_rows():
    return flag_rows("".join((ROOT / x).read_text() for x in PAGES if x.startswith("criterions/")))


def listed_flags(link):
    """A section's own, those that its sentence "It has the flags" names, and its other defaults."""
    section, flags = catalogue()[link], {}
    prose = " ".join(section.split())
    for sentence in re.findall(r"It has the flags? (.*?)\.(?: |$)", prose):
        for target in re.findall(r"\]\((.*?)\)", sentence):
            flags |= listed_flags(target)
        flags |= {flag: x for flag, x in all_flag_rows() if f"`--{flag}`" in sentence}
    flags |= flag_rows(section)
    return flags | dict(re.findall(r"`--([\w-]+)` defaults to ([\w.]*\w)", prose))


def shown(default):
    return (
        "none" if default in (None, dataclasses.MISSING) else str(default).replace("False", "off")
    )


def true_flags(name):
    theirs = (x.config for x in TERMS.values() if not x.__module__.startswith("fairseq_ext."))
    of_other_tests = {x.name for config in filter(None, theirs) for x in dataclasses.fields(config)}
    return {
        field.name.replace("_", "-"): shown(field.default)
        for field in dataclasses.fields(CRITERION_DATACLASS_REGISTRY[name])
        if "help" in field.metadata and field.name not in of_other_tests
    }


def test_the_catalogue_is_complete():
    assert sorted(path.stem for path in USER_DIR.glob("presets/*.yaml")) == OURS
    page = (ROOT / "criterions/README.md").read_text()
    assert sorted(re.findall(r"^#+ `(\w+)`$", page, re.MULTILINE)) == OURS


def test_the_catalogue_has_each_flag_once():
    flags = {flag for name in OURS for flag in true_flags(name)}
    assert sorted(flag for flag, _ in all_flag_rows()) == sorted(flags)


@pytest.mark.parametrize("name", OURS)
def test_a_section_lists_its_dataclass(name):
    assert listed_flags("#running-statistics") | listed_flags(f"#{name}") == true_flags(name)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.sampled("fused_hubert|fused_distillation")
def test_a_preset_trains(name, data, tables, teacher, tmp_path, request):
    folder, settings = {
        "fused_ctc": (data / "audio", ["criterion.loss_terms=[cr_ctc,inter_ctc]"]),
        "fused_distillation": (data, [f"criterion.teacher_path={teacher}"]),
        "fused_hubert": (data / "audio", ["model.label_rate=50"]),
        "fused_label_smoothed_cross_entropy_with_ctc": (data / "speech", []),
        "fused_masked_lm": (data / "lm", []),
        "fused_wav2vec": (data / "audio", []),
        "sentence_prediction_r3f": (tables / "data", ["task.num_classes=3"]),
    }.get(name, (data, []))
    if name == "fused_ctc":
        encoder = request.getfixturevalue("recogniser")("wav2vec").split()[-1]
        settings.append(f"model.w2v_path={encoder}")
    settings += [f"task.data={folder}", "optimization.max_update=2", "checkpoint.save_dir=out"]
    run_command(["fairseq-hydra-train", "--config-name", name, *settings], tmp_path)
    assert (tmp_path / "out/checkpoint_last.pt").exists()
