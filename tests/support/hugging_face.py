"""Tiny random Hugging Face models, with real tokenisers."""

import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

TEXTS = ["Where is my card?", "Größe: 5 € — naïve 😀 Привет 日本語", "a"]
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def _byte_level(folder):
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS * 2, 280, special_tokens=SPECIALS, show_progress=False)
    vocabulary = bpe.get_vocab()
    vocabulary.update({"spare": len(vocabulary), "<mask>": len(vocabulary) + 1})
    bpe.save_model(str(folder))
    merges = [tuple(line.split()) for line in (folder / "merges.txt").read_text().splitlines()[1:]]
    (folder / "vocab.json").unlink()
    return transformers.RobertaTokenizer(vocab=vocabulary, merges=merges)


def _unigram():
    pieces = sorted({*"".join(TEXTS).replace(" ", "▁"), *"<p>", "▁is", "card"} - {"語"})
    return transformers.XLMRobertaTokenizer(
        vocab=[(piece, -1.0) for piece in (*SPECIALS, *pieces, "<mask>")]
    )


def save_tiny(kind, folder, bias=0, **settings):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    tokeniser = _unigram() if kind == "xlm-roberta" else _byte_level(folder)
    if "bart" in kind:
        # Like bart-large-cnn, it has no embedding for <mask>.
        sizes = {"d_model": 16, "vocab_size": len(tokeniser) - 1, "max_position_embeddings": 64}
        for side, layers in (("encoder", 2), ("decoder", 1)):
            sizes |= {f"{side}_layers": layers, f"{side}_ffn_dim": 8 * layers}
            sizes |= {f"{side}_attention_heads": 2 * layers}
        config = transformers.BartConfig(**sizes, scale_embedding="scaled" in kind, **settings)
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 32, "max_position_embeddings": 66, "layer_norm_eps": 1e-5}
        sizes["vocab_size"] = len(tokeniser) + 3 * (kind == "roberta")
        config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    if bias:
        model.final_logits_bias.fill_(bias)
    model.save_pretrained(folder)
    tokeniser.save_pretrained(folder)
    return folder


LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C"]


def save_tiny_speech(
    kind, head, folder, tokens=LETTERS, normalize=False, blank="<pad>", attends=True, **settings
):
    """`head` is ForCTC, ForPreTraining or empty."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"conv_dim": (8,) * 4, "conv_kernel": (10, 4, 4, 4), "conv_stride": (5, 4, 4, 4)}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    sizes |= {"intermediate_size": 32, "vocab_size": len(tokens), "codevector_dim": 6}
    sizes |= {"num_codevectors_per_group": 5, "proj_codevector_dim": 4, "num_negatives": 3}
    config = transformers.AutoConfig.for_model(kind, mask_time_length=2, **sizes | settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, std=0.4 * (attends or "out_proj" not in name))
    if head == "ForCTC":
        (folder / "vocab.json").write_text(json.dumps({x: row for row, x in enumerate(tokens)}))
        how = {"pad_token": blank, "unk_token": "<unk>" if "<unk>" in tokens else "[UNK]"}
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", **how).save_pretrained(folder)
        # Like a trained model it writes no special token, and several words.
        unused = [row for row, x in enumerate(tokens) if len(x) > 1 and x != blank]
        model.lm_head.bias.data[unused] = -30
        with torch.no_grad():
            logits = model.eval()(torch.rand(1, 8000) - 0.5).logits[0]
        model.lm_head.bias.data -= logits.mean(0).index_fill(0, torch.tensor(unused), 0)
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize).save_pretrained(folder)
    return folder
