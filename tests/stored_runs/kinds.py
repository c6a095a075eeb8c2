"""The kinds of run that store_release.py archives, and their made-up inputs.

An archive holds its own copy of this table, so an edit here applies only to the next release.
Trained weights do not compress, so every model is as small as its flags allow.
"""

import importlib
import json
import shutil
import wave
from pathlib import Path

import av
import numpy as np
import safetensors.torch
import torch
import transformers

# No run has dropout, whose random bits differ between CPUs.
CHARGCLM = "--width 8 --blocks 1 --mlp-ratio 1 --context 32 --global-taps 4 --micro-batch-size 4 --grad-accum 1 "
CHARGCLM += "--steps-per-epoch 4 --epochs 12 --lr 3e-2 --min-lr 1e-2 --val-frac 0.1"
RIEMANN = "--seq-len 32 --batch-size 4 --grad-accum 1 --max-steps 48 --epochs 99 --dropout 0 --lr 3e-2 --shuffle "
RIEMANN += "--val-frac 0.1 --eval-every 4 --no-cpu-accel --init-from gpt2-tiny"
ARMT = "--data prepared --encoder encoder --steps 308 --stage-a 20 --dec-layers 1 --ffn 8 --bridge-hidden 8 --lr 2e-2 "
ARMT += "--max-tgt 16 --pool 64 --max-tokens 200 --warmup 2 --enc-warmup 2 --dropout 0 --eval-every 50 --eval-n 4 "
ARMT += "--quick-start --enc-lr-mult 1"
VOXCPM = "--pretrained_path base --train_manifest clips --val-frac 0.25 --num_iters 48 --warmup_steps 0 --lr 1e-2 "
VOXCPM += "--batch_size 2 --valid_interval 4 --max_len 2 --inference_timesteps 2"
TABULM = "--csv-dir tables --morpho-dim 4 --morpho-tr-nhead 1 --morpho-tr-nlayers 1 --morpho-tr-dim-feedforward 4 "
TABULM += "--stem-dim 4 --seq-tr-nhead 2 --seq-tr-nlayers 1 --seq-tr-dim-feedforward 8 --max-seq-len 64 --bpe-size 80 "
TABULM += "--morpho-tr-dropout 0 --seq-tr-dropout 0 --use-pos-aware-rel 0 --val-frac 0.2 --eval-every 20"
PRETRAIN = f"{TABULM} --num-iters 48 --batch-size 2 --accumulation-steps 1 --warmup 2 --lr 3e-2"
TUNE = f"{TABULM} --finetune-qa questions.json --qa-epochs 3 --qa-lr 1e-2 --qa-dropout 0"

GREEDY = "--temperature 0 --max-new 24"
TEXT = [f"--generate 'The cat' {GREEDY}", "--score held-out.txt"]
CHAT = [f"--generate 'cat?' {GREEDY}", "--score one-chat.jsonl"]
TRANSLATE = ["--translate lines.txt", "--translate lines.txt --beam 3"]
SAY = ["--say 'do re' --max_len 2 --inference_timesteps 2 --retries 0"]
ASK = [
    "--ask 'Vuga Inka ya Huye.' --table tables/0.csv",
    "--ask 'Akarere ki gafite Ihene nyinshi?' --table tables/1.csv",
]


def kind(script, train, uses, weights, **more):
    """One row of the table. `weights` matches the checkpoint's weight files."""
    defaults = dict(
        before=None,  # a run that must finish first
        stop_at=40,  # a step with a validation. At 41, the best checkpoint is not the newest.
        exports={"export": ""},  # each export's suffix and flags
        start="--init-from",  # the flag that starts a new run from an export
    )
    return dict(script=script, train=train, uses=uses, weights=weights) | defaults | more


def chargclm(flags, uses, **more):
    return kind("chargclm", f"{CHARGCLM} {flags}", uses, "Turing_*.pt", **more)


def riemann(flags, uses, **more):
    return kind("riemann", f"{RIEMANN} {flags}", uses, "*.safetensors", **more)


def voxcpm(flags, **more):
    return kind("voxcpm", f"{VOXCPM} {flags}", SAY, "*.safetensors", start="--pretrained_path", **more)


def tuned(flags):
    return kind("tabulm", f"{TUNE} {flags}", ASK, "tabulm_*.pt", before=f"{PRETRAIN} --num-iters 2", start=None)


KINDS = {
    "chargclm": chargclm("--data book.txt", TEXT, stop_at=41),
    "chargclm-chat": chargclm("--data chats.jsonl --chat --charset auto", CHAT),
    "chargclm-muon": chargclm("--data book.txt --optimizer muon --gate --ngrams 3 --ngram-rows 31", TEXT),
    "riemann": riemann("--data book.txt", TEXT, stop_at=41),
    "riemann-chat": riemann("--data chats.jsonl --chat --optimizer adamw", CHAT),
    "riemann-muon": riemann("--data book.txt --optimizer muon", TEXT),
    "riemann-video": riemann(
        "--data book.txt --multimodal-data videos.jsonl --multimodal-every 4", [f"--video clip.mp4 {GREEDY}", *TEXT]
    ),
    "armt": kind("armt", ARMT, TRANSLATE, "last.pt", stop_at=301, exports={"export": "", "int8": "--int8"}),
    "voxcpm-full": voxcpm(""),
    "voxcpm-lora": voxcpm(
        "--lora '{enable_lm: true, enable_dit: true, r: 1}' --distribute --hf_model_id base", stop_at=41
    ),
    "tabulm": kind("tabulm", PRETRAIN, ["--fill gaps.csv"], "tabulm_model*.pt"),
    "tabulm-paper": tuned("--qa-head paper --qa-match --qa-rank"),
    "tabulm-cells": tuned("--qa-head cells --qa-width 8 --qa-depth 1"),
}
PREPARE = "--data prepared --encoder encoder --vocab-size 300 --prepare numbers=pairs.tsv"


def write_inputs():
    """Into the working directory. The release's scripts must be the ones that import."""
    torch.manual_seed(0)
    write_texts()
    write_video()
    write_gpt2()
    write_pairs_and_encoder()
    write_clips_and_base()
    write_tables()


def write_texts():
    sounds = {"cat": "mews", "dog": "barks", "cow": "moos", "hen": "clucks"}
    lines = [f"The {animal} {sound}.\n" for animal, sound in sounds.items()]
    Path("book.txt").write_text("".join(lines) * 30)
    Path("held-out.txt").write_text("".join(reversed(lines)))
    chats = [json.dumps({"prompt": f"{animal}?", "response": sound}) + "\n" for animal, sound in sounds.items()]
    Path("chats.jsonl").write_text("".join(chats) * 30)
    Path("one-chat.jsonl").write_text(chats[0])


def write_video():
    with av.open("clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=10, width=48, height=32)
        for level in (0, 120, 240):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), level, np.uint8), "rgb24")))
        clip.mux(stream.encode())
    Path("videos.jsonl").write_text(json.dumps({"video": "clip.mp4", "prompt": "The dog barks."}))


def write_gpt2():
    """Riemann's smallest stage is 600 KB a checkpoint, so its runs start from a narrower GPT-2."""
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([Path("book.txt").read_text()], 262)
    tokenizer.save_pretrained("gpt2-tiny")
    ids = dict(vocab_size=len(tokenizer), bos_token_id=tokenizer.eos_token_id, eos_token_id=tokenizer.eos_token_id)
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=48, **ids)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2-tiny")


def write_pairs_and_encoder():
    digits = dict(zip("一二三四五六七八九", "one two three four five six seven eight nine".split(), strict=True))
    Path("pairs.tsv").write_text("".join(f"{a}{b}\t{digits[a]} {digits[b]}\n" for a in digits for b in digits))
    Path("lines.txt").write_text("一二\n七三\n九九\n")
    Path("encoder").mkdir()
    importlib.import_module("train_armt").write_demo_encoder(Path("encoder"))
    config = transformers.AutoConfig.from_pretrained("encoder", hidden_size=16, intermediate_size=8)
    transformers.AutoModel.from_config(config).save_pretrained("encoder")


def write_clips_and_base():
    script = importlib.import_module("train_voxcpm")
    script.make_demo(Path("demo"))
    config = json.loads(Path("demo/config.json").read_text())
    config["lm_config"].update(hidden_size=8, intermediate_size=8, num_hidden_layers=1, dim_model_base=8)
    config["lm_config"].update(num_attention_heads=2, num_key_value_heads=1)
    config["lm_config"]["rope_scaling"].update(long_factor=[1.0] * 2, short_factor=[1.0] * 2)
    for part in ("encoder_config", "dit_config"):
        config[part].update(hidden_dim=8, ffn_dim=8, num_heads=2)
    config["audio_vae_config"].update(encoder_dim=1, decoder_dim=16)
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(config))
    shutil.copy("demo/tokenizer.json", "base")
    shutil.rmtree("demo")

    config = script.read_config(Path("base"))
    config.flags = script.parse_args([])
    safetensors.torch.save_file(script.VoxCPM(config).state_dict(), "base/model.safetensors")
    vae = script.AudioVAE(config)
    with torch.no_grad():  # or the speech is a constant, whatever the model says
        for name, weight in vae.decoder.named_parameters():
            weight *= not name.endswith("bias")
    torch.save({"state_dict": vae.state_dict()}, "base/audiovae.pth")

    Path("clips").mkdir()
    for period, text in zip((16, 20, 32, 40), ("do re", "re mi", "mi fa", "fa sol"), strict=True):
        Path(f"clips/{period}.txt").write_text(text)
        with wave.open(f"clips/{period}.wav", "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((8000 * np.sin(np.arange(10240) * 2 * np.pi / period)).astype("<i2").tobytes())


def write_tables():
    places = ["Huye", "Nyanza", "Gasabo", "Rubavu"]
    questions = []
    Path("tables").mkdir()
    for n in range(5):
        cows = {place: 10 * (n + 1) + row for row, place in enumerate(places)}
        rows = [f"{place},{count},{count * 7 % 23}\n" for place, count in cows.items()]
        Path(f"tables/{n}.csv").write_text("Akarere,Inka,Ihene\n" + "".join(rows))
        for place, count in cows.items():
            questions.append(dict(table_file=f"{n}.csv", question=f"Vuga Inka ya {place}.", answer=str(count)))
    Path("questions.json").write_text(json.dumps(questions))
    Path("gaps.csv").write_text("Akarere,Inka,Ihene\nHuye,10,1\n,11,8\nGasabo,,15\nRubavu,19,4\n")
