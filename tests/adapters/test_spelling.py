"""Each kind of subword gives back the text that it was made from, with no flag."""

import json
from argparse import Namespace
from types import SimpleNamespace

import pytest
import sacrebleu
from fairseq.data import Dictionary, encoders
from fairseq.data.encoders.bytes import Bytes
from fairseq.data.encoders.characters import Characters
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, CharBPETokenizer

from fairseq_ext.adapters.generation import Speller, job_speller

TEXT = ["Ein Café für müde Straßenkinder", "猫 sitzt auf der Straße", "müde Kinder sitzen"]


def dictionary_of(lines):
    dictionary = Dictionary()
    for word in " ".join(lines).split():
        dictionary.add_symbol(word)
    dictionary.pad_to_multiple_(8)
    return dictionary


def spelled(lines, joining="auto", make=Speller):
    dictionary = dictionary_of(lines)
    spell = make(dictionary, joining)
    return [spell(dictionary.encode_line(line, add_if_not_exist=False).tolist()) for line in lines]


def trained(tokeniser, size):
    tokeniser.train_from_iterator(TEXT, size, min_frequency=1, show_progress=False)
    return tokeniser


def pieces(tokeniser, size):
    return [" ".join(trained(tokeniser, size).encode(text).tokens) for text in TEXT]


KINDS = {
    "bytes": lambda: map(Bytes.encode, TEXT),
    "characters": lambda: map(Characters.encode, TEXT),
    "gpt2": lambda: pieces(ByteLevelBPETokenizer(), 280),
    "bert": lambda: pieces(BertWordPieceTokenizer(lowercase=False, strip_accents=False), 60),
    "word ends": lambda: pieces(CharBPETokenizer(bert_normalizer=False), 50),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_real_tokeniser_has_split_is_joined(kind):
    lines = list(KINDS[kind]())
    assert spelled(lines) == TEXT and spelled(lines, "none") == lines != TEXT


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a@@ b c d@@", "ab c d"),
        ("▁a b ▁c", "ab c"),
        ("▁caf <0xC3> <0xA9> ▁ <0xE7> <0x8C> <0xAB> ▁ <0xE7> <0x8C>", "café 猫 \ufffd\ufffd"),
        ("▁caf Ã© ▁Ã ł", "cafÃ© Ãł"),
        ("▁caf Ã© ▁ç Ƌ«", "café 狫"),
        ("« ▁ é t é ▁ »", "« été »"),
        ("S Ã O ▁ J O Ã O ▁ é ▁ 1 º ▁ ú", "SÃO JOÃO é 1º ú"),
        ("A B | A |", "AB A"),
        ("_a b _c", "ab c"),
        ("a b_EOW c_EOW", "ab c"),
        ("it &apos;s well @-@ kn@@ own", "it &apos;s well @-@ known"),
        ("12 7 99", "12 7 99"),
        ("a￭ b ￭, c ￭-￭ d e ￭ f", "ab, c-d ef"),
        ("a b▁ c▁", "ab c"),
    ],
    ids=range(14),
)
def test_marks(line, expected):
    assert spelled([line]) == [expected]


def test_whole_words_stay_whole_beside_stray_marks():
    line = " ".join(
        ["▁", "|", "@@@", "￭", "##th", "_id", "Ġgantija", *(f"w{n}" for n in range(200))]
    )
    assert spelled([line]) == [line]


@pytest.mark.parametrize("mark", ["@@", "￭"])
def test_one_split_word_among_many_is_joined(mark):
    whole = " ".join(f"w{n}" for n in range(200))
    assert spelled([f"{whole} play{mark} ing"]) == [f"{whole} playing"]


def test_a_word_that_is_lost_matches_nothing():
    dictionary = dictionary_of(["a"])
    spell, tokens = Speller(dictionary, "auto"), [dictionary.unk()] * 2
    assert spell(tokens) == "<unk> <unk>" and spell(tokens, ["x", "y"]) == "x y"
    assert sacrebleu.sentence_chrf(spell(tokens), [spell(tokens, [])]).score == 0


def for_folder(folder, bpe=None):
    task = SimpleNamespace(cfg=Namespace(data=str(folder)), build_tokenizer=lambda _: None)
    task.build_bpe = lambda _: bpe
    return lambda dictionary, joining: job_speller(task, None, dictionary, joining)


def test_the_numbers_of_a_byte_level_bpe(tmp_path):
    tokeniser = trained(ByteLevelBPETokenizer(), 280)
    vocab, merges = tokeniser.save_model(str(tmp_path))
    lines = [" ".join(map(str, tokeniser.encode(text).ids)) for text in TEXT]
    assert spelled(lines, make=for_folder(tmp_path)) == TEXT
    files = {"bpe_vocab": vocab, "bpe_merges": merges}
    bpe, dictionary = (
        encoders.build_bpe(Namespace(bpe="hf_byte_bpe", **files)),
        dictionary_of(lines),
    )
    tokens = [*map(dictionary.index, lines[2].split()), dictionary.unk()]
    assert for_folder(tmp_path, bpe)(dictionary, "auto")(tokens) == f"{TEXT[2]}<unk>"


def test_gpt2s_numbers_need_their_file(tmp_path):
    with pytest.raises(ValueError, match=r"numbers for words.*encoder.json.*--bpe gpt2"):
        spelled(["40000 7"], make=for_folder(tmp_path / "bin"))
    (tmp_path / "encoder.json").write_text(json.dumps({"a": 40000, "Ġb": 7}))
    assert spelled(["40000 7"], make=for_folder(tmp_path / "bin")) == ["a b"]
