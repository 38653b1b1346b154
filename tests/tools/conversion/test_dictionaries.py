"""Data that fairseq's own recipes made, whose dictionary need not follow the tokeniser's ids."""

import json
import random

import pytest
import torch
import transformers
from fairseq.checkpoint_utils import load_model_ensemble_and_task
from tokenizers import Tokenizer

from fairseq_ext import predict
from fairseq_ext.files import InputError
from fairseq_ext.tools.conversion.export_hf import export_hf
from tests.support.commands import run, train
from tests.support.hugging_face import TEXTS
from tests.support.models import MASKED_LM
from tests.support.tables import CLASSIFIER, write_csv


def shuffled(words):
    return random.Random(0).sample(words, len(words))


def numbering(kind, imported):
    """The word for each of the tokeniser's tokens, and the dictionary's words in order."""
    vocabulary = Tokenizer.from_file(str(imported / "tokenizer.json")).get_vocab()
    tokens = [x for x in sorted(vocabulary, key=vocabulary.get)[4:] if x != "<mask>"]
    if kind == "pieces":
        return {token: token for token in tokens}, shuffled(tokens)
    if kind == "permuted ids":
        words = {token: str(vocabulary[token]) for token in tokens}
        return words, shuffled(list(words.values()))
    # As in fairseq's RoBERTa: numbered from 0, as GPT-2 does it or in any other way.
    order = tokens if kind == "gpt2" else shuffled(tokens)
    words = {token: str(number) for number, token in enumerate(order)}
    return words, [words[token] for token in (tokens if kind == "gpt2" else tokens[::-1])]


def train_on_words(folder, imported, kind, flags=""):
    words, dictionary = numbering(kind, imported)
    tokeniser = Tokenizer.from_file(str(imported / "tokenizer.json"))
    # The tiny Unigram model lacks one character.
    rows = [tokeniser.encode(text, add_special_tokens=False).tokens for text in TEXTS]
    lines = [" ".join(words.get(token, "<unk>") for token in row) for row in rows]
    (folder / "encoder.json").write_text(
        json.dumps({k: int(v) for k, v in words.items() if v.isdecimal()})
    )
    (folder / "words").write_text("".join(f"{word} 1\n" for word in dictionary))
    for part, text, own in (("input0", lines, f"--srcdict {folder}/words"), ("label", "aba", "")):
        (folder / f"{part}.txt").write_text("\n".join(text) + "\n")
        files = f"--trainpref {folder}/{part}.txt --validpref {folder}/{part}.txt"
        run("preprocess", f"--only-source {files} {own} --destdir {folder}/{part}")
    flags = f"--criterion sentence_prediction --num-classes 2 --max-update 2 --lr 1 {flags}"
    train(folder, folder, f"{flags} --max-positions 64", model=CLASSIFIER, user_dir=None)
    return folder / "checkpoint_last.pt"


def logits_in_training(checkpoint):
    (model,), _, task = load_model_ensemble_and_task([str(checkpoint)])
    rows = task.load_dataset("valid")
    head = {"features_only": True, "classification_head_name": "sentence_classification_head"}
    inputs = (rows.collater([rows[n]])["net_input"] for n in range(len(TEXTS)))
    return torch.cat([model.eval()(**one, **head)[0] for one in inputs]).detach()


@pytest.mark.parametrize("kind", ["permuted ids", "pieces", "gpt2", "named"])
def test_predict_and_export_feed_the_ids_of_training(pretrained, tmp_path, kind):
    imported = pretrained("xlm-roberta" if kind == "pieces" else "roberta")[1]
    flags = f"--bpe gpt2 --gpt2-encoder-json {tmp_path}/encoder.json" * (kind == "named")
    checkpoint = train_on_words(tmp_path, imported, kind, flags)
    expected = logits_in_training(checkpoint)

    table = write_csv(tmp_path / "t.csv", [[text] for text in TEXTS], ["text"])
    predict(checkpoint, table, tmp_path / "out.jsonl", pretrained=imported, output_logits=True)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    torch.testing.assert_close(torch.tensor([row["logits"] for row in rows]), expected)

    export_hf(checkpoint, tmp_path / "out", pretrained=imported)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    tokeniser = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(
        model(**tokeniser(TEXTS, padding=True, return_tensors="pt")).logits, expected
    )


@pytest.mark.parametrize("names_another_bpe", [False, True])
def test_numbers_of_unknown_meaning_are_refused(pretrained, tables, tmp_path, names_another_bpe):
    imported = pretrained("roberta")[1]
    (tmp_path / "other.json").write_text('{"elsewhere": 0}')
    flags = f"--bpe gpt2 --gpt2-encoder-json {tmp_path}/other.json" * names_another_bpe
    checkpoint = train_on_words(tmp_path, imported, "unnamed", flags)
    with pytest.raises(InputError, match="not made of this tokeniser's tokens or ids"):
        predict(checkpoint, tables / "test.csv", tmp_path / "out.tsv", pretrained=imported)
    with pytest.raises(InputError, match="not made of this tokeniser's tokens or ids"):
        export_hf(checkpoint, tmp_path / "out", pretrained=imported)


def test_a_masked_language_model_is_exported_in_the_tokenisers_order(pretrained, tmp_path):
    imported = pretrained("roberta")[1]
    train_on_words(tmp_path, imported, "permuted ids")
    flags = "--criterion masked_lm --max-update 2 --lr 1 --tokens-per-sample 64 --max-positions 64"
    train(tmp_path / "input0", tmp_path / "lm", flags, model=MASKED_LM, user_dir=None)
    export_hf(tmp_path / "lm/checkpoint_last.pt", tmp_path / "out", pretrained=imported)
    (ours,), _, task = load_model_ensemble_and_task([f"{tmp_path}/lm/checkpoint_last.pt"])
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    words, mask = task.source_dictionary, task.mask_idx
    rows = [0, 1, 2, 3, *(words.index(str(n)) for n in range(4, len(words) - 1)), mask]
    ids = torch.tensor([[0, 9, 30, len(rows) - 1, 2]])
    expected = ours.eval()(torch.tensor(rows)[ids])[0][..., rows]
    torch.testing.assert_close(theirs(ids).logits, expected)
