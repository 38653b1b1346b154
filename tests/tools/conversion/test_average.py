import re
import shutil

import pytest
import torch
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

from fairseq_ext.cli import main
from fairseq_ext.compat.checkpoints import safe_load
from tests.compat.test_checkpoints import MakesAFolder
from tests.support.commands import ON_MAIN, execute, train
from tests.support.copies import IS_OLDER


@pytest.fixture(scope="module")
def saved(data, tmp_path_factory):
    """Updates 1 to 6 without the fifth, at a rate too high to keep improving."""
    folder = tmp_path_factory.mktemp("saved")
    flags = "--criterion fused_cross_entropy --share-all-embeddings --save-interval-updates 1"
    return folder, train(data, folder, f"{flags} --max-update 6 --lr 0.5")


def average(capsys, *words):
    code = main(["average", *map(str, words)])
    return code, "".join(capsys.readouterr())


def weights(path):
    state = load_checkpoint_to_cpu(str(path))["model"]
    return {name: value for name, value in state.items() if "_float_tensor" not in name}


def test_equals_the_fp64_mean_and_generates_in_plain_fairseq(saved, data, tmp_path, capsys):
    paths, output = [saved[0] / f"checkpoint_1_{n}.pt" for n in (3, 1, 2)], tmp_path / "mean.pt"
    assert average(capsys, *paths, "--output", output)[0] == 0
    parts, mean = [weights(path) for path in paths], weights(output)
    # The release's unused copies, which any other fairseq refuses.
    copies = [
        key for key in parts[0] if re.search(r"\.(in_proj|out_proj|fc1|fc2)_(weight|bias)", key)
    ]
    assert len(copies) == 8 * (not (ON_MAIN or IS_OLDER))
    kept = parts[0].keys() - set(copies)
    expected = {key: (sum(p[key].double() for p in parts) / 3).float() for key in kept}
    torch.testing.assert_close(mean, expected, rtol=0, atol=0)
    assert (
        len({mean[f"{side}.embed_tokens.weight"].data_ptr() for side in ("encoder", "decoder")})
        == 1
    )
    state = safe_load(output)
    assert (
        state["optimizer_history"][-1]["num_updates"] == 3 and "last_optimizer_state" not in state
    )
    log = execute(f"fairseq-generate {data} --path {output} --cpu --max-len-b 3").stdout
    assert log.count("\nH-") == 4


@pytest.mark.parametrize("flag", ["--last", "--best"])
def test_chooses_from_a_folder(saved, tmp_path, capsys, flag):
    folder, run = saved
    _, log = average(capsys, folder, flag, 3, "--output", tmp_path / "mean.pt")
    chosen = [safe_load(path)["optimizer_history"][-1]["num_updates"] for path in log.split()[5:]]
    kept = [record for record in run.records("valid") if record["num_updates"] != 5]
    best = sorted(kept, key=lambda record: record["loss"])[:3]
    expected = {"--last": [3, 4, 6], "--best": sorted(record["num_updates"] for record in best)}
    assert sorted(chosen) == expected[flag] and expected["--best"] != expected["--last"]
    assert "not 9" in average(capsys, folder, flag, 9, "--output", tmp_path / "mean.pt")[1]


def test_a_copy_counts_once_and_another_run_counts(saved, tmp_path, capsys):
    paths = [saved[0] / f"checkpoint_{name}.pt" for name in ("1_1", "1_2")]
    paths.append(shutil.copy(paths[1], tmp_path / "checkpoint_last.pt"))
    state = safe_load(paths[1])
    state["model"][FC] += 1
    torch.save(state, other := tmp_path / "other.pt")
    _, log = average(capsys, *paths, other, "--output", tmp_path / "mean.pt")
    expected = sum(weights(path)[FC] for path in (*paths[:2], other)) / 3
    torch.testing.assert_close(weights(tmp_path / "mean.pt")[FC], expected)
    assert "checkpoint_last" not in log


def test_halves_and_counters(saved, tmp_path, capsys):
    for update, (weight, count) in enumerate([(1, 7), (1 + 2**-10, 9)], 1):
        state = safe_load(saved[0] / f"checkpoint_1_{update}.pt")
        state["model"] = {"_ema": {"w": torch.tensor(weight).half()}, "n": torch.tensor(count)}
        torch.save(state, tmp_path / f"{update}.pt", _use_new_zipfile_serialization=update == 1)
    average(capsys, tmp_path / "2.pt", tmp_path / "1.pt", "--output", tmp_path / "mean.pt")
    assert safe_load(tmp_path / "mean.pt")["model"] == {"_ema": {"w": 1 + 2**-11}, "n": 9}


FC = "decoder.layers.0.fc1.bias"
DIGESTS = {"dictionaries": {"target dictionary": "0" * 64}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["model"].pop(FC), f"{FC} is of shape [32] in"),
        (lambda s: s["model"].update({FC: torch.ones(1)}), "but of shape [1] in"),
        (lambda s: s["model"].update(more=torch.ones(1)), "more is absent in"),
        (lambda s: s["model"][FC].fill_(torch.nan), f"{FC} has NaN"),
        (lambda s: s["model"][FC][:1].fill_(torch.inf), f"{FC} has NaN or inf"),
        (lambda s: s["model"][FC].fill_(-torch.inf), f"{FC} has NaN or inf"),
        (lambda s: vars(s["cfg"]["model"]).update(encoder_attention_heads=4), "heads is 2 in"),
        (lambda s: s["extra_state"].update(fairseq_ext=DIGESTS), "target dictionary's digest"),
        (lambda s: s.update(hook=MakesAFolder("made")), "was not loaded: it needs"),
        (lambda s: s.pop("model"), "not a fairseq checkpoint"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_lost(saved, tmp_path, capsys, change, message):
    first, output = saved[0] / "checkpoint_1_1.pt", tmp_path / "mean.pt"
    state = safe_load(saved[0] / "checkpoint_1_2.pt")
    change(state)
    torch.save(state, tmp_path / "other.pt")
    output.write_text("earlier")
    code, log = average(capsys, first, tmp_path / "other.pt", "--output", output)
    assert code == 1 and message in log
    assert output.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_bad_arguments(saved, tmp_path, capsys):
    copy = shutil.copy(saved[0] / "checkpoint_last.pt", tmp_path)
    assert "would overwrite" in average(capsys, copy, "--output", copy)[1]
    assert "one folder with --last" in average(capsys, tmp_path, "--output", tmp_path / "x")[1]
    assert "at least 1" in average(capsys, tmp_path, "--best", 0, "--output", tmp_path / "x")[1]


def test_torchs_own_attention_keeps_its_weights(saved, tmp_path, capsys):
    state = safe_load(saved[0] / "checkpoint_1_1.pt")
    state["model"].update({"own.in_proj_weight": torch.ones(2), "own.fc1_weight": torch.ones(2)})
    torch.save(state, tmp_path / "own.pt")
    average(capsys, tmp_path / "own.pt", "--output", tmp_path / "mean.pt")
    assert {"own.in_proj_weight", "own.fc1_weight"} <= weights(tmp_path / "mean.pt").keys()
