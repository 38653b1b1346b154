"""Repairs to reading and scoring data: each gives the right value, and without it a known fault."""

import json
import logging
import re
from functools import partial

import numpy as np
import pytest
import sacrebleu

from fairseq_ext.compat import SWITCH
from tests.compat.test_recipe_repairs import without
from tests.support.commands import NO_CASE, execute, forget_fairseq, run, train
from tests.support.models import MASKED_LM
from tests.support.processes import launch

NUMPY_2 = np.lib.NumpyVersion(np.__version__) >= "2.0.0"


def last_offset(folder):
    """Three shards, each with one item of 1.2 GB by its index."""
    logging.basicConfig(level="INFO", force=True)
    forget_fairseq()
    from fairseq.data.indexed_dataset import MMapIndexedDataset, MMapIndexedDatasetBuilder

    with MMapIndexedDataset.Index.writer(f"{folder}/shard.idx", np.uint16) as index:
        index.write([600_000_000])
    (folder / "shard.bin").touch()
    builder = MMapIndexedDatasetBuilder(f"{folder}/all.bin", np.uint16)
    for _ in range(3):
        builder.merge_file_(f"{folder}/shard")
    builder.finalize(f"{folder}/all.idx")
    index = MMapIndexedDataset.Index(f"{folder}/all.idx")
    return int(index[2][0])


def test_offsets_past_two_gigabytes(tmp_path):
    (mended,) = launch(last_offset, tmp_path)
    assert mended.value == 2_400_000_000 and (SWITCH in mended.output) == NUMPY_2
    assert (launch(last_offset, tmp_path, env={SWITCH: "numpy-offsets"})[0].value < 0) == NUMPY_2


def size_of_a_long_line():
    logging.basicConfig(level="INFO", force=True)
    forget_fairseq()
    from fairseq.data import TokenBlockDataset

    lines = TokenBlockDataset([[0] * 65_600], [65_600], 512, pad=1, eos=2, break_mode="eos")
    return int(lines.sizes[0])


def test_a_line_of_more_than_65535_tokens_keeps_its_size():
    (mended,) = launch(size_of_a_long_line)
    assert mended.value == 65_600 and f"{SWITCH}=long-lines" in mended.output
    assert launch(size_of_a_long_line, env={SWITCH: "long-lines"})[0].value == 64


def test_an_epoch_with_no_remainder_resumes_whole(data, tmp_path):
    flags = "--skip-remainder-batch --batch-size 4 --max-epoch 1 --disable-validation"
    fit = partial(train, data, user_dir=None)
    unbroken = fit(tmp_path / "unbroken", flags).column("loss")
    fit(tmp_path, f"{flags} --max-update 3")
    cut = fit(tmp_path, f"{flags} --no-save", **without("remainder-resume")).column("loss")
    resumed = fit(tmp_path, flags)
    assert resumed.column("loss") == unbroken[3:] != cut
    assert resumed.log.count(f"{SWITCH}=remainder-resume") == 1


def test_buckets_end_at_sizes_that_occur(data, tmp_path):
    from fairseq.data.data_utils import get_buckets

    assert get_buckets(np.array([1, 2, 8, 9]), 2).tolist() == [2, 9]
    assert train(
        data, tmp_path, "--num-batch-buckets 2 --max-tokens 64 --max-update 1", user_dir=None
    ).records()


def test_a_cached_data_set_trains_as_a_mapped_one(data, tmp_path):
    splits = f"--trainpref {data.parent}/train --validpref {data.parent}/valid --joined-dictionary"
    run("preprocess", f"-s src -t tgt {splits} --dataset-impl cached --destdir {tmp_path}")
    flags, cached = "--max-update 2 --no-save", "--dataset-impl cached"
    losses = train(tmp_path, tmp_path, f"{flags} {cached}").column("loss")
    assert losses == train(data, tmp_path, flags).column("loss")
    assert (
        "KeyError" in train(tmp_path, tmp_path, f"{flags} {cached}", **without("cached-data")).log
    )


def print_word_starts():
    from fairseq.data import MaskTokensDataset

    init = MaskTokensDataset.__init__

    def init_and_print(self, *args, **kwargs):
        init(self, *args, **kwargs)
        print("starts:", json.dumps(self.mask_whole_words.tolist()))

    MaskTokensDataset.__init__ = init_and_print


def test_whole_words_are_masked(tmp_path):
    (tmp_path / "encoder.json").write_text(json.dumps({"Ġun": 0, "do": 1}))
    (tmp_path / "vocab.bpe").write_text("#version\n")
    (tmp_path / "text").write_text("0 1 0 0 1\n" * 8)
    texts = f"--trainpref {tmp_path}/text --validpref {tmp_path}/text --padding-factor 1"
    run("preprocess", f"--only-source {texts} --destdir {tmp_path}")
    flags = "--criterion masked_lm --mask-whole-words --max-update 1 --no-save"
    bpe = f"--gpt2-encoder-json {tmp_path}/encoder.json --gpt2-vocab-bpe {tmp_path}/vocab.bpe"
    how = {"model": MASKED_LM, "user_dir": None}
    masked = train(
        tmp_path, tmp_path, f"{flags} --bpe gpt2 {bpe}", prelude=[print_word_starts], **how
    )
    assert "starts: [1, 1, 1, 1, 1, 0," in masked.log and masked.records()
    refused = train(tmp_path, tmp_path, flags, check=False, **how)
    assert "needs --bpe" in refused.log and not refused.records()
    assert (
        "no attribute 'args'"
        in train(tmp_path, tmp_path, flags, **how, **without("whole-words")).log
    )


def test_a_bpe_with_no_settings(data, teacher):
    options = f"{data} --path {teacher} --bpe characters --max-len-b 3"
    assert re.search(r"\nT-\d\t(w\d+){2,}\n", run("generate", options).log)
    assert "bpe/characters" in run("generate", options, **without("plain-bpes")).log


def test_sentence_bleu(tmp_path):
    ours, theirs = "the cat sat on a mat", "the cat sat on the mat"
    for name, text in (("sys", ours), ("ref", theirs)):
        (tmp_path / name).write_text(text + "\n")
    flags = f"--sentence-bleu --sys {tmp_path}/sys --ref {tmp_path}/ref"
    expected = sacrebleu.sentence_bleu(ours, [theirs], "add-k").score
    assert f"0 BLEU4 = {expected:.2f}" in run("score", flags).log
    assert "TypeError" in run("score", flags, **without("score-sentences")).log


# The main thread ends while the loader's is inside torch, and takes a moment to shut down.
LEAVES_EARLY = """
import time, torch
from fairseq.data.iterators import BufferedIterator
class Batches(list):
    def __iter__(self):
        return (sum(torch.ones(99, 99).sum() for _ in range(999)) for _ in range(999))
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
slow = Slow()
next(BufferedIterator(999, Batches(range(999))))
"""


@pytest.mark.parametrize("repaired", [True, False])
@pytest.mark.sampled(NO_CASE)
def test_a_process_that_is_still_prefetching_ends_with_code_0(tmp_path, repaired):
    (tmp_path / "leave.py").write_text(LEAVES_EARLY)
    env = {} if repaired else {SWITCH: "prefetch-at-exit"}
    assert (
        execute(f"python {tmp_path}/leave.py", env=env, check=False).returncode == 0
    ) == repaired
