"""Each console command of stock fairseq, in each of its modes. `make sweep` runs them."""

import io
import shutil
import sys
from functools import partial

import pytest

from tests.support.commands import DECODER, ENCODER, NO_CASE, TRANSFORMER, run, train
from tests.support.models import LANGUAGE_MODEL, LSTM, MASKED_LM, MULTILINGUAL, SPEECH, folder_for

pytestmark = pytest.mark.sampled(NO_CASE)

OPTIMISERS = [
    *(f"--optimizer {x}" for x in ("adadelta", "adafactor", "adagrad", "adam", "adamax", "sgd")),
    "--optimizer adam --use-old-adam",
    "--optimizer adam --memory-efficient-fp16 --fp16-init-scale 1",
    "--fp16 --fp16-no-flatten-grads --fp16-init-scale 1",
    "--amp --optimizer adam",
    "--lr-scheduler cosine --warmup-updates 1 --min-lr 1e-4",
    "--lr-scheduler inverse_sqrt",
    "--lr-scheduler manual --epoch2lr \"{'1-9': 0.1}\"",
    "--lr-scheduler polynomial_decay --total-num-update 9",
    "--lr-scheduler reduce_lr_on_plateau",
    "--lr-scheduler step --lr-deacy-period 2",
    "--lr-scheduler tri_stage --warmup-steps 1 --hold-steps 1 --decay-steps 2",
    "--lr-scheduler triangular --max-lr 0.1",
]
TRAINER = [
    "--num-batch-buckets 2 --max-tokens 64",
    "--num-workers 1 --data-buffer-size 2",
    "--grouped-shuffling --update-epoch-batch-itr True --update-ordered-indices-seed",
    "--curriculum 1 --update-freq 2",
    "--truncate-source --max-source-positions 6 --skip-invalid-size-inputs-valid-test",
    "--required-seq-len-multiple 4 --left-pad-target --upsample-primary 2",
    "--store-ema --ema-fp32",
    "--keep-best-checkpoints 1 --keep-last-epochs 1 --patience 3",
    "--eval-bleu --eval-bleu-print-samples --eval-bleu-args '{\"max_len_b\": 3}'",
    "--write-checkpoints-asynchronously",
    "--log-format simple --log-file {out}/log",
    "--log-format tqdm",
    "--checkpoint-activations",
    "--offload-activations",
    "--encoder-layerdrop 0.5 --decoder-layerdrop 0.5",
    "--quant-noise-pq 0.1 --quant-noise-pq-block-size 4",
    "--adaptive-softmax-cutoff 10 --criterion adaptive_loss --ddp-backend legacy_ddp",
]
SIZES = "--encoder-embed-dim 16 --decoder-embed-dim 16"
KERNELS = "--encoder-kernel-size-list [3] --decoder-kernel-size-list [3]"
CONVOLUTIONS = f"{SIZES} --encoder-layers [(16,3)] --decoder-layers [(16,3)]"
NAT = f"--task translation_lev --criterion nat_loss {ENCODER} {DECODER} --noise full_mask"
GENERATING = [
    LSTM,
    f"--arch fconv {CONVOLUTIONS} --decoder-out-embed-dim 16",
    f"--arch fconv_self_att {CONVOLUTIONS} --decoder-out-embed-dim 16 --self-attention True",
    f"--arch lightconv {ENCODER} {DECODER} {KERNELS}",
    f"--arch lightconv {ENCODER} {DECODER} {KERNELS} --decoder-conv-type lightweight",
    f"--arch nonautoregressive_transformer {NAT}",
    f"--arch nacrf_transformer {NAT} --crf-beam-approx 4",
    f"--arch iterative_nonautoregressive_transformer {NAT} --train-step 2 --dae-ratio 0.5",
    SPEECH,
    SPEECH.replace("s2t_transformer", "s2t_conformer") + " --attn-type espnet --pos-enc-type rope",
]
MODELS = [
    *MULTILINGUAL.values(),
    f"{MULTILINGUAL['translation_multi_simple_epoch']} --sampling-method temperature "
    "--virtual-epoch-size 30",
    *(f"{LANGUAGE_MODEL} --sample-break-mode {x}" for x in ("none", "complete", "complete_doc")),
    f"{LANGUAGE_MODEL} --tokens-per-sample 4 --shorten-method random_crop --add-bos-token",
    f"{LANGUAGE_MODEL} --adaptive-input --adaptive-input-cutoff 10",
    "--task language_modeling --arch lstm_lm --decoder-embed-dim 16 --decoder-out-embed-dim 16",
    f"{MASKED_LM} --criterion masked_lm --mask-multiple-length 2 --mask-stdev 1",
    f"{MASKED_LM} --criterion masked_lm --freq-weighted-replacement",
]
SEARCH = [
    "--nbest 2 --lenpen 0.5 --unkpen 1 --min-len 2 --unnormalized",
    "--sampling --sampling-topk 3 --beam 2 --nbest 2",
    "--sampling --sampling-topp 0.5 --beam 1 --temperature 0.5",
    "--diverse-beam-groups 2 --beam 4",
    "--diversity-rate 0.5",
    "--match-source-len --max-len-b 20",
    "--prefix-size 1",
    "--no-repeat-ngram-size 2",
    "--print-alignment",
    "--print-alignment soft",
    "--retain-dropout --post-process --fp16",
    "--lm-path {lm} --lm-weight 0.1",
    "--path {mt}:{mt}",
]
GENERATE = [
    "--score-reference",
    "--num-shards 2 --shard-id 1 --results-path {out}",
    *(f"--scoring {x}" for x in ("sacrebleu", "chrf", "wer")),
]
EVAL_LM = [
    "",
    "--context-window 2 --tokens-per-sample 8",
    "--output-word-probs --output-word-stats",
    "--softmax-batch 4 --post-process",
    "--fp16",
]
SCORE = ["", "--sacrebleu", "--sentence-bleu", "--ignore-case --order 2"]
PREPROCESS = [
    "--workers 2 --thresholdsrc 2 --nwordstgt 9",
    "--dict-only",
    "--alignfile {text}/train.align",
    "--align-suffix align --workers 2",
]


@pytest.fixture(scope="module")
def places(data, tmp_path_factory):
    found = {"text": data.parent}
    for name, model in (("mt", TRANSFORMER), ("lm", LANGUAGE_MODEL)):
        folder = tmp_path_factory.mktemp(name)
        train(folder_for(data, model), folder, "--max-update 2", model=model, user_dir=None)
        found[name] = folder / "checkpoint_last.pt"
    return found


def filled(flags, **places):
    for name, place in places.items():
        flags = flags.replace(f"{{{name}}}", str(place))
    return flags


def train_and_resume(data, folder, flags, model=TRANSFORMER):
    for updates in (3, 7):
        options = f"{filled(flags, out=folder)} --max-update {updates}"
        log = train(data, folder, options, model=model, user_dir=None).log
        assert f"@ {updates} updates" in log


@pytest.mark.parametrize("flags", OPTIMISERS + TRAINER)
def test_train(data, tmp_path, flags):
    train_and_resume(data, tmp_path, flags)


@pytest.mark.parametrize("model", MODELS + GENERATING)
def test_a_model_or_task(data, tmp_path, model):
    folder = folder_for(data, model)
    train_and_resume(folder, tmp_path, "--lr 1e-3", model)
    if model in GENERATING:
        task = (
            model.split()[model.split().index("--task") + 1] if "--task" in model else "translation"
        )
        flags = f"--task {task} --gen-subset valid --max-len-b 3 --batch-size 8"
        assert (
            "\nH-" in run("generate", f"{folder} --path {tmp_path}/checkpoint_last.pt {flags}").log
        )


@pytest.mark.parametrize("flags", SEARCH + GENERATE)
def test_generate(data, places, tmp_path, flags):
    flags = filled(flags, out=tmp_path, **places)
    if "--lm-path" in flags:
        data = shutil.copytree(data, tmp_path.with_name("with-dict"))
        shutil.copy(data / "dict.tgt.txt", data / "dict.txt")
    log = run("generate", f"{data} --path {places['mt']} --max-len-b 5 {flags}").log
    assert "\nH-" in log + "".join(path.read_text() for path in tmp_path.iterdir())


def type_in(text):
    sys.stdin = io.StringIO(text)


@pytest.mark.parametrize(
    "flags",
    [
        *SEARCH[:5],
        "--buffer-size 2 --batch-size 2",
        "--bpe bytes",
        "--bpe characters --tokenizer space",
        "--constraints",
        "--constraints unordered",
    ],
)
def test_interactive(data, places, flags):
    text = "w1 w2\tw3\nw4\tw5\n" if "constraints" in flags else "w1 w2\nw4\n"
    options = f"{data} --path {places['mt']} --max-len-b 5 {flags}"
    assert "\nH-1" in run("interactive", options, prelude=[partial(type_in, text)]).log


@pytest.mark.parametrize("flags", ["", "--fp16", "--valid-subset valid,test"])
def test_validate(data, places, flags):
    options = f"{data} --path {places['mt']} --task translation --batch-size 8 --log-format json"
    assert run("validate", f"{options} {flags}").column("loss", "valid")


@pytest.mark.parametrize("flags", EVAL_LM)
def test_eval_lm(data, places, flags):
    options = f"{data}/lm --path {places['lm']} --gen-subset valid --batch-size 4 {flags}"
    assert "Perplexity" in run("eval-lm", options).log


@pytest.mark.parametrize("flags", SCORE)
def test_score(data, flags):
    files = f"--sys {data.parent}/test.src --ref {data.parent}/test.tgt"
    assert "BLEU" in run("score", f"{files} {flags}").log


def preprocess(text, folder, flags):
    splits = f"--trainpref {text}/train --validpref {text}/valid"
    run("preprocess", f"-s src -t tgt {splits} --destdir {folder} {filled(flags, text=text)}")


@pytest.mark.parametrize("flags", PREPROCESS)
def test_preprocess(data, tmp_path, flags):
    preprocess(data.parent, tmp_path, flags)
    assert (tmp_path / "dict.src.txt").exists()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", ["raw", "lazy", "cached", "mmap"])
def test_each_kind_of_data_set(data, tmp_path, kind, workers):
    preprocess(data.parent, tmp_path, f"--dataset-impl {kind} --workers {workers}")
    train_and_resume(tmp_path, tmp_path, f"--dataset-impl {kind}")
