"""A full disk or a truncated input gives one line, exit code 1, and no output."""

import os
import resource
import shutil

import pytest

from fairseq_ext.cli import main


@pytest.fixture
def commands(pretrained, tmp_path):
    source, imported = (shutil.copytree(x, tmp_path / x.name) for x in pretrained("roberta"))
    return {
        "import-hf": (source, [source]),
        "export-hf": (imported, [imported / "model.pt", "--data", imported]),
        "average": (imported, [imported / "model.pt", pretrained("roberta")[1] / "model.pt"]),
    }


def assert_fails_in_one_line(command, words, folder, capsys):
    assert main([command, *map(str, words), "--output", str(folder / "outputs/out")]) == 1
    assert not list((folder / "outputs").iterdir())
    message = capsys.readouterr().err.partition("error: ")[2]
    assert message.count("\n") == 1
    return message


@pytest.mark.parametrize("room", [100, 9000, 30000])
@pytest.mark.parametrize("command", ["import-hf", "export-hf", "average"])
def test_a_full_disk(commands, tmp_path, capsys, command, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        message = assert_fails_in_one_line(command, commands[command][1], tmp_path, capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large; make room" in message


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("import-hf", name) for name in ("model.safetensors", "config.json", "tokenizer.json")),
        *(("export-hf", name) for name in ("model.pt", "dict.txt", "tokenizer.json")),
        ("average", "model.pt"),
    ],
)
def test_a_truncated_input(commands, tmp_path, capsys, command, name, share):
    folder, words = commands[command]
    os.truncate(folder / name, int((folder / name).stat().st_size * share))
    assert str(folder) in assert_fails_in_one_line(command, words, tmp_path, capsys)
