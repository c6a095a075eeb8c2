"""Running the scripts, and reading what they leave."""

import contextlib
import importlib
import importlib.util
import json
import shlex
import socket
import subprocess
import sys
import wave
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import common

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

# A few steps of each script, with every option that holds state of its own. Each run crosses an epoch's edge,
# an evaluation and a scheduled save within its eight steps.
TINY = {
    "chargclm": "--demo --width 16 --ngram-rows 31 --context 24 --global-taps 20 --micro-batch-size 2 --dropout 0.1 "
    "--grad-accum 2 --steps-per-epoch 7 --epochs 2 --val-batches 3 --max-new 4 --shift-windows",
    "riemann": "--demo --tokenizer bpe:300 --seq-len 16 --batch-size 2 --grad-accum 2 --dropout 0.1 --max-steps 8 "
    "--multimodal-every 3 --eval-every 4 --val-batches 3 --save-every 2 --warmup 2 --max-new 4 "
    "--no-cpu-accel 0 --force-cpu-accel --cpu-micro-step-every 3",
    "armt": "--demo --steps 8 --stage-a 4 --max-tokens 60 --pool 24 --accum 2 --dropout 0.1 --eval-every 4 --eval-n 6 "
    "--ffn 32 --bridge-hidden 16 --dec-layers 1 --warmup 2 --max-tgt 12",
    "voxcpm": "--demo --num-iters 8 --batch-size 3 --grad-accum-steps 2 --valid-interval 4 --save-interval 2 --keep 2 "
    "--warmup-steps 2 --max-len 2 --inference-timesteps 2 --lora '{enable_lm: true, enable_dit: true, dropout: 0.1}'",
    "tabulm": "--demo --num-iters 8 --batch-size 2 --accumulation-steps 2 --number-of-load-batches 3 --save-every 2 "
    "--seq-tr-dropout 0.1 --morpho-tr-dropout 0.1 --seq-tr-nlayers 1 --morpho-dim 8 --stem-dim 8 --eval-every 4 "
    "--qa-questions 8 --qa-batch-size 4 --val-frac 0.02",
}
WEIGHTS = {  # the file at the top of a run folder, and the key inside it
    "chargclm": ("Turing_*.pt", "model"),
    "riemann": ("model.safetensors", None),
    "armt": ("last.pt", "model"),
    "voxcpm": ("[lm]o*.safetensors", None),
    "tabulm": ("tabulm_model*.pt", "model_state_dict"),
}
NO_DROPOUT = dict.fromkeys(TINY, "--dropout 0")
NO_DROPOUT |= {"tabulm": "--seq-tr-dropout 0 --morpho-tr-dropout 0", "voxcpm": "--lora '{dropout: 0.0}'"}
SPEAK = "--max_len 2 --inference_timesteps 2 --retries 0 --seed 1"
USES = {  # every way of using each model, on the files of `write_inputs`; the first is the usual one
    "chargclm": ["--generate Line --max-new 6 --top-p 0.9 --seed 1", "--score book.txt", "--export export"],
    "riemann": [
        "--generate Line --max-new 4 --top-p 0.9 --seed 1",
        "--video clip.mp4 --max-new 4",
        "--score book.txt",
        "--export export",
    ],
    "armt": ["--translate lines.txt", "--translate lines.txt --beam 2 --int8", "--score pairs.tsv", "--export export"],
    "voxcpm": [
        f"--say do {SPEAK}",
        f"--say do --prompt_audio clips/a.wav --prompt_text mi {SPEAK}",
        "--score clips",
        "--export export",
    ],
    "tabulm": [
        "--ask 'Vuga Inka ya Huye.' --table tables/0.csv",
        "--score-qa questions.json --csv-dir tables",
        "--score tables",
        "--fill gaps.csv",
        "--export export",
    ],
}
SCORE = {name: next(flags for flags in uses if flags.startswith("--score ")) for name, uses in USES.items()}
INIT_FROM = dict.fromkeys(TINY, "--init-from") | {"voxcpm": "--lora_path"}
STEPS = dict.fromkeys(TINY, lambda steps: f"--steps {steps}")  # the flags for a tiny run of another length
STEPS["chargclm"] = lambda steps: f"--epochs {steps // 4}"
PLAIN = "--device cpu --precision fp32 --log-every 1"
GATED = (  # a fork of chargclm with a new layer, as old and new texts
    '    flags.group("model")\n',
    '    flags.group("model")\n    add("--swiglu", False, "use a gated MLP")\n',
    "SHAPE = (",
    'SHAPE = ("swiglu", ',
    "        self.up = ",
    "        self.mlp_gate = nn.Linear(C, cfg.mlp_ratio * C)\n        self.up = ",
    "F.gelu(self.up(",
    "F.silu(self.mlp_gate(self.mlp_norm(x_BTC))) * (self.up(",
)
every_script = pytest.mark.parametrize("name", TINY)
# A drill of common.py runs on the fastest script in the quick tests, and on the others in the slow ones.
DRILLED = [pytest.param(name, marks=() if name == "chargclm" else pytest.mark.slow) for name in TINY]
drill = pytest.mark.parametrize("name", DRILLED)


def words(*parts):
    """Strings are split as a shell would; paths and numbers stay whole."""
    return [word for part in parts for word in (shlex.split(part) if isinstance(part, str) else [str(part)])]


def module(name):
    return importlib.import_module(f"train_{name}")


def source(name):
    """The script's file: the kit's own, or the copy that --fork made."""
    return Path(module(name).__file__)


def import_file(path):
    """A script from elsewhere. It imports today's common.py, as a fork does."""
    spec = importlib.util.spec_from_file_location(f"imported_{path.stem}", path.resolve())
    sys.modules[spec.name] = imported = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys, "dont_write_bytecode", True):  # an edit within the same second must be seen
        spec.loader.exec_module(imported)
    return imported


def needs_shared(*paths):
    missing = [f"../shared/{path}" for path in paths if not (SHARED / path).exists()]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}; see docs/forking.md")


def write_fork(name, new_name, *edits):
    """Copy a script to fork/train_<new_name>.py, and replace each old text by the new text that follows it."""
    text = (ROOT / f"train_{name}.py").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return write(f"fork/train_{new_name}.py", text)


def fork(name, monkeypatch, *edits):
    """From here on, the script is a copy with the edits of `write_fork`."""
    monkeypatch.setitem(sys.modules, f"train_{name}", import_file(write_fork(name, name, *edits)))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")
    return Path(path)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def run(name, *parts):
    """Run a script in this process, on the CPU in float32 unless told otherwise."""
    module(name).main(words(PLAIN, *parts))


def printed(capsys, name, *parts):
    """What a run prints on stdout."""
    capsys.readouterr()
    run(name, *parts)
    return capsys.readouterr().out


def tiny(name, out, *parts):
    run(name, TINY[name], "--out", Path(out), *parts)
    return Path(out)


def command(name, *parts, launcher=()):
    flags = words(PLAIN, *parts)
    return [sys.executable, *launcher, str(source(name)), *flags]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options):
    """A `launcher` for `command` and `shell`."""
    return "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}", *options


def shell(name, *parts, launcher=(), status=0, **options):
    done = subprocess.run(
        command(name, *parts, launcher=launcher), capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == status, done.stderr[-3000:]
    return done


def refused(capsys, name, *parts):
    """The one error line of a run that must end with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(name, *parts)
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert (stop.value.code, len(errors)) == (2, 1)
    return errors[0]


def device(precision="fp32"):
    return common.Device(common.Config(device="cpu", precision=precision, compile="off", seed=0))


def weights(name, out):
    pattern, key = WEIGHTS[name]
    [path] = Path(out).glob(pattern)
    return common.load(path)[key] if key else common.load(path)


def log(out, key=None):
    records = [json.loads(line) for line in Path(out, "train_log.jsonl").read_text().splitlines()]
    return [record for record in records if key is None or key in record]


def logged(out, key):
    return [record[key] for record in log(out, key)]


def timeless(out):
    return [{k: v for k, v in record.items() if not k.endswith(("_s", "seconds"))} for record in log(out)]


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def shake(model, std=0.1):
    """Move every weight off its first value, so that no zero or one hides a mistake."""
    with torch.no_grad():
        for p in model.parameters():
            p += std * torch.randn_like(p)
    return model


@contextlib.contextmanager
def no_network():
    """Every connection and name lookup fails before it is made. Yields the list of those that were tried."""
    attempts = []

    def refuse(*args, **_):
        attempts.append(args)
        raise OSError("this test has no network")

    with mock.patch.object(socket.socket, "connect", refuse), mock.patch.object(socket, "getaddrinfo", refuse):
        yield attempts


def write_inputs():
    """Small made-up files for USES."""
    Path("book.txt").write_text("".join(f"Line {n} of a made-up book.\n" for n in range(3)))
    Path("chat.jsonl").write_text("".join(json.dumps({"prompt": f"{n}", "response": "ok"}) + "\n" for n in range(60)))
    if importlib.util.find_spec("av"):
        write_clip("clip.mp4", 3)
    Path("lines.txt").write_text("十二\n7\n")
    Path("pairs.tsv").write_text("十二\ttwelve\n7\tseven\n")
    write_wav("clips/a.wav", 0.5 * np.sin(np.arange(4000)))
    Path("clips/a.txt").write_text("do")
    for n in range(3):
        common.write(Path(f"tables/{n}.csv"), f"Akarere,Inka\nHuye,{n}\nNyanza,7\n".encode())
    Path("gaps.csv").write_text("Akarere,Inka\nHuye,\nNyanza,7\n")
    Path("questions.json").write_text(json.dumps([dict(table_file="0.csv", question="Ni iki?", answer="7")]))


def write_corpus(name, folder, stem="train"):
    """Enough made-up files for a tiny run. Returns the flags that train on them; ARMT must --prepare <stem>.tsv."""
    folder = Path(folder)
    if name == "armt":
        write(folder / f"{stem}.tsv", "".join("\t".join(module(name).spell(n)) + "\n" for n in range(100, 220)))
        return f"--data {shlex.quote(str(folder / 'prepared'))}"
    for n in range(8):
        if name == "voxcpm":
            write_wav(folder / f"{stem}{n}.wav", 0.5 * np.sin(np.arange(9000) / (n + 1)))
            write(folder / f"{stem}{n}.txt", ["do", "re mi", "fa", "sol la"][n % 4])
        elif name == "tabulm":
            write(folder / f"{stem}{n}.csv", f"Akarere,Inka\nHuye,{n + 10}\nNyanza,{3 * n}\nGasabo,{n * n + 50}\n")
        else:
            write(folder / f"{stem}{n}.txt", "".join(f"Line {n}{line} of a made-up book.\n" for line in range(20)))
    return f"--data {shlex.quote(str(folder))} --val-frac 0.2"


def use_from_python(name, path, device="cpu"):
    return use(name, module(name).load(path, device=device))


def network(name, path):
    """The nn.Module that `load` opens."""
    loaded = module(name).load(path, device="cpu")
    return loaded.encoder.model if name == "tabulm" else loaded.model


def use(name, trained):
    if name == "armt":
        return trained.translate(["十二"])
    if name == "voxcpm":
        return trained.say("do", max_len=2, inference_timesteps=2, seed=1)[0].tolist()
    if name == "tabulm":
        return trained.ask("Vuga Inka ya Huye.", "tables/0.csv")
    return trained.generate("Line", max_new=4, seed=1)


def write_clip(path, frames):
    av = pytest.importorskip("av")
    with av.open(path, "w") as clip:
        stream = clip.add_stream("mpeg4", rate=10, width=48, height=32)
        for level in np.linspace(0, 250, frames):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), level, np.uint8), "rgb24")))
        clip.mux(stream.encode())


def write_wav(path, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((32767 * samples).astype("<i2").tobytes())
