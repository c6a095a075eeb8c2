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
        trainer=script,  # the script that trains it, if that is one of FORKS
        begun=None,  # an earlier release and its run, which this release takes further
    )
    return dict(script=script, train=train, uses=uses, weights=weights) | defaults | more


def chargclm(flags, uses, **more):
    return kind("chargclm", f"{CHARGCLM} {flags}", uses, "Turing_*.pt", **more)


def riemann(flags, uses, **more):
    return kind("riemann", f"{RIEMANN} {flags}", uses, "*.safetensors", **more)


def voxcpm(flags, **more):
    return kind("voxcpm", f"{VOXCPM} {flags}", SAY, "*.safetensors", **{"start": "--pretrained_path"} | more)


def pretrained(flags, **more):
    return kind("tabulm", f"{PRETRAIN} {flags}", ["--score tables"], "tabulm_model*.pt", **more)


def tuned(flags):
    return kind("tabulm", f"{TUNE} {flags}", ASK, "tabulm_*.pt", before=f"{PRETRAIN} --num-iters 2", start=None)


NO_EXPORT = dict(exports={}, start=None)
LORA = "--lora '{enable_lm: true, enable_dit: true, r: 1}' --distribute --hf_model_id base"
# Under a preset, only the sizes and the length are typed.
CHARGCLM_LAPTOP = "--preset laptop --data book.txt --width 8 --blocks 1 --context 16 --ngram-rows 31 --ngram-dropout 0 "
CHARGCLM_LAPTOP += "--epochs 8"
RIEMANN_LAPTOP = "--preset laptop --data book.txt --init-from gpt2-tiny --seq-len 16 --steps 48"
ARMT_LAPTOP = "--preset laptop --data mixed --encoder encoder --enc-layers 1 --steps 48 --dec-layers 1 --ffn 8 "
ARMT_LAPTOP += "--bridge-hidden 8 --max-tgt 16 --pool 64 --max-tokens 200 --dropout 0 --mix numbers:1,digits:2 "
ARMT_LAPTOP += "--train-on-held-out"
VOXCPM_LORA = f"--preset lora --pretrained_path base --train_manifest clips --steps 48 --batch_size 2 {LORA}"
TABULM_LAPTOP = "--preset laptop --csv-dir english --morpho-dim 4 --morpho-tr-dim-feedforward 4 --stem-dim 8 "
TABULM_LAPTOP += "--seq-tr-nlayers 2 --seq-tr-dim-feedforward 8 --bpe-size 80"
UNTRAINED = f"{TABULM_LAPTOP} --morphology none --steps 0"
QUERY = f"{TABULM_LAPTOP} --finetune-qa --qa-questions 48 --qa-batch-size 2 --qa-epochs 2 --qa-width 8 --qa-depth 1 "
QUERY += "--qa-dropout 0 --qa-warmup 2"
ASK_ENGLISH = ["--ask 'Which town has the most cows?' --table english/0.csv"]

# Each fork's script, and its edits: an old text, then the new one.
FORKS = {
    "gated": (  # a new layer behind a new flag
        "chargclm",
        ('    flags.group("model")\n', '    flags.group("model")\n    add("--swiglu", False, "use a gated MLP")\n'),
        ("SHAPE = (", 'SHAPE = ("swiglu", '),
        ("        self.up = ", "        self.mlp_gate = nn.Linear(C, cfg.mlp_ratio * C)\n        self.up = "),
        ("F.gelu(self.up(", "F.silu(self.mlp_gate(self.mlp_norm(x_BTC))) * (self.up("),
    ),
    "slower": ("riemann", ('add("--warmup", 0,', 'add("--warmup", 9,')),  # the stock model, trained otherwise
}


def edited(text, edits):
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    return text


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
    "voxcpm-lora": voxcpm(LORA, stop_at=41),
    "tabulm": pretrained(""),
    "tabulm-paper": tuned("--qa-head paper --qa-match --qa-rank"),
    "tabulm-cells": tuned("--qa-head cells --qa-width 8 --qa-depth 1"),
    "tabulm-query": kind("tabulm", QUERY, ASK_ENGLISH, "tabulm_*.pt", before=UNTRAINED, start=None, stop_at=136),
    # Untidy data: subfolders, files named like held-out splits, repeats, and files that a reader may get wrong.
    "chargclm-folder": chargclm("--data library", TEXT, **NO_EXPORT),
    "chargclm-val-data": chargclm("--data library --glob '**/*.txt' --val-data library/test.txt", TEXT, **NO_EXPORT),
    "chargclm-chat-folder": chargclm("--data talks --chat", CHAT, **NO_EXPORT),
    "riemann-folder": riemann("--data library", TEXT, **NO_EXPORT),
    "riemann-corpus": riemann("--data corpus", TEXT, **NO_EXPORT),
    "riemann-chat-folder": riemann("--data talks --chat", CHAT, **NO_EXPORT),
    "voxcpm-folder": voxcpm(f"{LORA} --train_manifest voice --val_manifest voice/dev", **NO_EXPORT),
    "voxcpm-subtitles": voxcpm(f"{LORA} --train_manifest talk", **NO_EXPORT),
    "tabulm-folder": pretrained("--csv-dir shelf", **NO_EXPORT),
    "tabulm-untidy": pretrained("--csv-dir untidy", **NO_EXPORT),
    # Presets, which a later release may change.
    "chargclm-laptop": kind("chargclm", CHARGCLM_LAPTOP, TEXT, "Turing_*.pt", **NO_EXPORT),
    "riemann-laptop": kind("riemann", RIEMANN_LAPTOP, TEXT, "*.safetensors", **NO_EXPORT),
    "armt-laptop": kind("armt", ARMT_LAPTOP, ["--score pairs.tsv"], "last.pt", **NO_EXPORT),
    "voxcpm-preset": kind("voxcpm", VOXCPM_LORA, SAY, "*.safetensors", **NO_EXPORT),
    "tabulm-laptop": kind(
        "tabulm", f"{TABULM_LAPTOP} --steps 48", ["--score english"], "tabulm_model*.pt", **NO_EXPORT
    ),
    # Runs that two releases have trained, and forks' runs.
    "chargclm-older": chargclm("--data chats.jsonl --chat --charset auto", CHAT, stop_at=44, **NO_EXPORT)
    | {"begun": ("f89af17", "chargclm-chat")},
    "riemann-older": riemann("--data chats.jsonl --chat --optimizer adamw", CHAT, stop_at=44, **NO_EXPORT)
    | {"begun": ("f89af17", "riemann-chat")},
    "riemann-slower": riemann("--data book.txt", TEXT, trainer="slower"),
    "gated": kind("gated", f"{CHARGCLM} --data book.txt --swiglu", TEXT, "Turing_*.pt"),
}
PREPARE = [
    "--data prepared --encoder encoder --vocab-size 300 --prepare numbers=pairs.tsv",
    "--data mixed --encoder encoder --vocab-size 300 --prepare numbers=pairs.tsv --prepare digits=digits.tsv "
    "--dev digits.tsv --train-on-held-out --preset laptop --enc-layers 1",
]


def write_inputs():
    """Into the working directory. The release's scripts must be the ones that import."""
    torch.manual_seed(0)
    write_texts()
    write_video()
    write_gpt2()
    write_pairs_and_encoder()
    write_clips_and_base()
    write_tables()
    write_untidy_texts()
    write_untidy_clips()
    write_untidy_tables()


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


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
    Path("digits.tsv").write_text("".join(f"{a}\t{digits[a]}\n" for a in digits))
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
        write_tones(f"clips/{period}.wav", period)


def write_tones(path, *periods):
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        for period in periods:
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


def write_untidy_texts():
    book = Path("book.txt").read_text()
    write("library/about.txt", "These are made-up lines about animals.\n")
    write("library/book.txt", book + "The café’s cat is naïve.\n" * 9)
    write("library/test.txt", "The hen barks.\nThe dog mews.\n" * 20)
    write("library/.notes.txt", "The cow is hidden.\n" * 20)
    write("library/more/book.txt", "The cat moos.\n" * 40)
    write("library/records.jsonl", '{"text": "The cow clucks."}\n' * 20)
    write("corpus/pretrain_corpus.txt", book)
    write("corpus/other.txt", "The hen barks.\n" * 40)

    turns = [("user", "cat?", {}), ("assistant", "moos", {"weight": 0}), ("user", "no", {}), ("assistant", "mews", {})]
    weighted = json.dumps({"messages": [dict(role=role, content=text, **more) for role, text, more in turns]})
    write("talks/train.jsonl", Path("chats.jsonl").read_text() + f"{weighted}\n" * 9)
    write("talks/test.jsonl", '{"prompt": "hen?", "response": "barks"}\n' * 9)
    write("talks/more/chats.jsonl", '{"prompt": "dog?", "response": "moos"}\n' * 9)


def write_untidy_clips():
    shutil.copytree("clips", "voice")
    write("voice/dev/25.txt", "sol la")
    write_tones("voice/dev/25.wav", 25)
    times = [("00.000", "00.900"), ("00.600", "01.280"), ("01.280", "01.920"), ("01.920", "02.560")]  # two overlap
    texts = ["do re", "re mi", "mi fa", "fa sol"]
    cues = [f"00:00:{start} --> 00:00:{end}\n{text}\n\n" for (start, end), text in zip(times, texts, strict=True)]
    write("talk/talk.vtt", "WEBVTT\n\n" + "".join(cues))
    write_tones("talk/talk.wav", 16, 20, 32, 40)


def write_untidy_tables():
    for n in range(10):
        towns = ["Alder", "Birch", "Cedar", "Maple"]
        rows = [f"{town},{10 * n + row * 3 % 4},2020-0{row + 1}-1{n}\n" for row, town in enumerate(towns)]
        write(f"english/{n}.csv", "Town,Cows,Counted\n" + "".join(rows))

    shutil.copytree("tables", "shelf")
    shutil.copy("tables/0.csv", "shelf/copy of 0.csv")
    write("shelf/test.csv", "Akarere,Inka\nHuye,91\nNyanza,92\n")
    write("shelf/more/5.csv", "Akarere,Inka\nHuye,93\nNyanza,94\n")
    write("shelf/empty.csv", "")

    shutil.copytree("tables", "untidy")
    write("untidy/no_header.csv", "Huye,5,7\nNyanza,6,1\nGasabo,2,4\n")
    write("untidy/losses.csv", "Akarere,Inyungu\nHuye,($5.00)\nNyanza,($7.50)\n")
    write("untidy/no_total.csv", "Akarere,Inka,Ihene\nHuye,10,1\nNyanza,20,2\nGasabo,30,3\nRubavu,7,9\n")
    write("untidy/marks.csv", "Akarere,Inka\nHuye,***\nNyanza,7\nGasabo,2.5M\nRubavu,***\n")
