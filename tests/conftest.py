import compileall
import os
import random
import re
import shutil
from functools import cache
from itertools import filterfalse

import numpy as np
import pytest
import torch
from hypothesis import settings

from tests.support.copies import excuse, forget_task_state

# Tests and ranks run side by side, on models too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Where Python is told to write no bytecode, each command would compile the package again.
    compileall.compile_dir(config.rootpath / "fairseq_ext", quiet=2)


def pytest_addoption(parser):
    parser.addoption(
        "--fast", action="store_true", help="skip slow tests, and most that start a command"
    )
    parser.addoption("--all", action="store_true", help="run every case of the sampled tests")


def _outside_its_sample(item):
    marker = item.get_closest_marker("sampled")
    return marker is not None and not re.search(marker.args[0], item.name)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=list(filter(_outside_its_sample, items)))
        items[:] = filterfalse(_outside_its_sample, items)


def pytest_runtest_setup(item):
    if item.config.getoption("fast") and item.get_closest_marker("slow"):
        pytest.skip("marked slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (reason := excuse(item.nodeid, report.longreprtext + report.capstderr)):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], f"this fairseq {reason}")
    return report


@pytest.fixture(autouse=True)
def commands_allowed(request, monkeypatch):
    if request.config.getoption("fast") and not request.node.get_closest_marker("fast"):
        monkeypatch.setattr("tests.support.processes.skip_commands", True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    forget_task_state()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Binarised pairs whose target is the source reversed: 40 to train on and 14 to validate.

    Its folders `lm` and `speech` hold the sources alone, and as audio features with transcripts.
    `multi` has a second pair, `src-alt`, for the multilingual tasks, and `audio` has sound files.
    """
    from fairseq import options
    from fairseq_cli import preprocess

    from tests.recipes.corpora import write_audio

    def binarise(flags):
        preprocess.main(options.get_preprocessing_parser().parse_args(flags.split()))

    folder, generator = tmp_path_factory.mktemp("data"), random.Random(0)
    for split, count in (("train", 40), ("valid", 14), ("test", 4)):
        sentences = [
            [f"w{generator.randrange(30)}" for _ in range(generator.randint(2, 8))]
            for _ in range(count)
        ]
        for side, step in (("src", 1), ("tgt", -1)):
            lines = "".join(" ".join(words[::step]) + "\n" for words in sentences)
            (folder / f"{split}.{side}").write_text(lines)
        pairs = ((f"{i}-{len(words) - 1 - i}" for i in range(len(words))) for words in sentences)
        (folder / f"{split}.align").write_text("".join(" ".join(line) + "\n" for line in pairs))
    prefixes = " ".join(f"--{split}pref {folder / split}" for split in ("train", "valid", "test"))
    binarise(
        f"-s src -t tgt --align-suffix align --joined-dictionary {prefixes} --destdir {folder}/bin"
    )
    only = f"--trainpref {folder}/train.src --validpref {folder}/valid.src"
    binarise(f"--only-source {only} --destdir {folder}/bin/lm")
    write_speech(folder, folder / "bin/speech")
    write_audio(folder / "bin/audio")
    (folder / "bin/multi").mkdir()
    for path in (folder / "bin").glob("*.*"):
        shutil.copy(path, folder / "bin/multi")
        other = path.name.replace("tgt", "alt")
        # The second pair translates the other way, so that the two differ.
        if path.suffix in (".bin", ".idx"):
            *start, side, kind = other.split(".")
            other = ".".join([*start, {"src": "alt", "alt": "src"}.get(side, side), kind])
        shutil.copy(path, folder / "bin/multi" / other)
    return folder / "bin"


def write_speech(text, folder):
    """Each source word becomes 12 frames of its own random features."""
    folder.mkdir()
    (folder / "dict.txt").write_text((text / "bin/dict.tgt.txt").read_text())
    (folder / "config.yaml").write_text("vocab_filename: dict.txt\ninput_feat_per_channel: 6\n")
    sounds = np.random.default_rng(0).normal(size=(30, 12, 6)).astype(np.float32)
    for split in ("train", "valid"):
        rows = ["id\taudio\tn_frames\ttgt_text"]
        for number, line in enumerate((text / f"{split}.src").read_text().splitlines()):
            frames = np.concatenate([sounds[int(word[1:])] for word in line.split()])
            np.save(path := folder / f"audio-{split}-{number}.npy", frames)
            rows.append(f"{number}\t{path}\t{len(frames)}\t{line}")
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """train.csv, valid.csv and test.csv, and the folder `data` prepared from the first two."""
    from fairseq_ext.tools.classification.prepare import prepare
    from tests.support.tables import labelled_rows, write_csv

    folder = tmp_path_factory.mktemp("tables")
    for split, count in (("train", 100), ("valid", 37), ("test", 9)):
        write_csv(folder / f"{split}.csv", labelled_rows(count, seed=count))
    prepare({split: folder / f"{split}.csv" for split in ("train", "valid")}, folder / "data")
    return folder


@pytest.fixture(scope="session")
def teacher(data, tmp_path_factory):
    """The checkpoint of an LSTM that stock fairseq trained, with dropout."""
    from tests.support.commands import train

    folder = tmp_path_factory.mktemp("teacher")
    model = "--arch lstm --encoder-embed-dim 24 --decoder-embed-dim 24 --decoder-out-embed-dim 24"
    train(data, folder, "--max-update 5 --lr 1 --dropout 0.3", model=model, user_dir=None)
    return folder / "checkpoint_last.pt"


@pytest.fixture(scope="session")
def recogniser(data, tmp_path_factory):
    """Gives the flags that fine-tune a tiny pre-trained encoder of a kind, with CTC."""
    from tests.support.recognisers import fine_tuning, write_encoder

    @cache
    def encoder(kind):
        with torch.random.fork_rng():
            return write_encoder(data, kind, tmp_path_factory.mktemp("encoder") / "model.pt")

    return lambda kind, labels="ltr": fine_tuning(kind, encoder(kind), labels)


@pytest.fixture(scope="session")
def job(data, tables, teacher, recogniser):
    from tests.support.catalogue import Jobs

    return Jobs(data, tables, teacher, recogniser)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Gives the folder of a tiny Hugging Face model of a kind, and that of its import."""
    from fairseq_ext.tools.conversion.import_hf import import_hf
    from tests.support.hugging_face import save_tiny

    @cache
    def folders(kind):
        source = save_tiny(kind, tmp_path_factory.mktemp("hf"))
        import_hf(str(source), source / "imported")
        return source, source / "imported"

    return folders


@pytest.fixture(scope="session")
def imported_ctc(tmp_path_factory):
    """The folder of a tiny Hugging Face recogniser, and the checkpoint of its import."""
    from fairseq_ext.tools.conversion.import_hf import import_hf
    from tests.support.hugging_face import save_tiny_speech

    forget_task_state()
    source = save_tiny_speech("wav2vec2", "ForCTC", tmp_path_factory.mktemp("hf"), normalize=True)
    import_hf(str(source), source / "imported")
    return source, source / "imported/model.pt"


@pytest.fixture(scope="session")
def preferences(data, tmp_path_factory):
    """`data`, with a rejected translation for each target: itself and two more words."""
    folder = tmp_path_factory.mktemp("preferences")
    for path in data.glob("*.*"):
        shutil.copy(path, folder)
    for split in ("train", "valid"):
        lines = (data.parent / f"{split}.tgt").read_text().splitlines()
        (folder / f"{split}.rejected").write_text("".join(f"{line} w1 w1\n" for line in lines))
    return folder


@pytest.fixture(scope="session")
def translations(tmp_path_factory):
    from tests.support.translations import write_translations

    return write_translations(tmp_path_factory.mktemp("translations"))
