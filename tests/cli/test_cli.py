import re
import sys

from fairseq_ext.adapters.trainer import PATCHES
from fairseq_ext.cli import main
from fairseq_ext.compat.faults import FAULTS
from fairseq_ext.compat.imports import watcher
from fairseq_ext.compat.requirements import FAIRSEQ_COMMAND
from tests.support.commands import ON_MAIN, USER_DIR, execute, forget_fairseq
from tests.support.copies import IS_OLDER
from tests.support.processes import launch


def test_user_dir():
    assert execute("fairseq-ext user-dir").stdout == f"{USER_DIR}\n"


def test_help_imports_no_torch():
    output = execute("fairseq-ext --help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stdout
    assert "doctor" in output and "argparse" in output and "torch" not in output


def test_doctor_on_a_sound_installation(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    for fact in (
        "ok       fairseq: ",
        "safe-checkpoints",
        "fused_rdrop",
        "gloo",
        "fused equals plain",
    ):
        assert fact in output
    assert all(f"{patch.target} " in output for patch in PATCHES)
    for name, fault in FAULTS.items():
        assert re.search(rf" {name} +{re.escape(fault)}\n", output), name
    assert output.endswith("All checks passed.\n")


def test_doctor_sets_apart_the_repairs_that_are_not_in_force(capsys, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_NO_REPAIRS", "stale-loader")
    monkeypatch.setitem(watcher().misfits, "cached-data", AttributeError())
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"turned off:\n +\* stale-loader ", output)
    assert re.search(r"do not fit this fairseq:\n +cached-data ", output)
    assert output.endswith("These checks did not pass: switch.\n")


def doctor_without_fairseq():
    forget_fairseq()
    sys.modules["fairseq"] = None
    return main(["doctor"])


def test_doctor_runs_when_fairseq_does_not_import():
    (outcome,) = launch(doctor_without_fairseq, env={"FAIRSEQ_EXT_NO_REPAIRS": "1"})
    assert outcome.value == 1
    for line in (FAIRSEQ_COMMAND, "fix: unset FAIRSEQ_EXT_NO_REPAIRS", "ok       losses"):
        assert line in outcome.output


def test_without_fairseq_each_command_says_what_to_run(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "fairseq", None)
    assert (main(["user-dir"]), main(["script", "a.py"])) == (0, 1)
    output = capsys.readouterr()
    assert output.out == f"{USER_DIR}\n"
    assert [line.endswith(FAIRSEQ_COMMAND) for line in output.err.splitlines()] == [True, True]


def test_a_torchaudio_that_cannot_load_is_only_a_note(capsys, monkeypatch):
    for module in ("torchaudio", "fairseq.libnat"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "note     torchaudio does not load" in output and "only the Levenshtein" in output
    assert ("a checkout or a fork" if ON_MAIN or IS_OLDER else "0.12.2, the release") in output


def run_script(words):
    return main(["script", *map(str, words)])


def test_fairseqs_scripts_run_whichever_torchaudio_there_is(data, tmp_path):
    words = ["hubert/simple_kmeans/dump_mfcc_feature.py", data / "audio", "valid", 1, 0, tmp_path]
    assert launch(run_script, words)[0].value == 0
    assert (tmp_path / "valid_0_1.len").read_text().split()[:2] == ["48", "50"]


def test_an_unknown_script_is_named(capsys):
    assert run_script(["no/such.py"]) == 1 and "has no no/such.py" in capsys.readouterr().err
