"""Edits that a fork would make. Each takes effect, and is never mistaken for the stock model."""

import sys
from pathlib import Path

import kit
import pytest
import torch
import torch.nn.functional as F
import transformers

import common
import train_riemann as script

PLAIN = "--multimodal 0 --no-cpu-accel --dropout 0 --val-frac 0 --stop-at 3"
FLAG = '    flags.group("model")\n'
DATA_FLAG = '    add("--text-key"'
IN_MODEL = "        self.grad_checkpointing = False\n"
LOSS = "        return F.cross_entropy(logits_NV.float(), targets_N)\n"
# An edit to attention, with a flag in SHAPE and a table that no checkpoint holds.
WAVY = (
    *(FLAG, f'{FLAG}    add("--wavy", 0.0, "scale the queries by position")\n'),
    *("SHAPE: tuple[str, ...] = ()", 'SHAPE = ("wavy",)'),
    "        self.dropout = cfg.dropout\n",
    "        self.dropout = cfg.dropout\n"
    '        self.register_buffer("waves", 1 + cfg.wavy * torch.arange(256).sin()[:, None], persistent=False)\n',
    "        if cache is not None:\n",
    "        q_BHTD = q_BHTD * self.waves[start : start + q_BHTD.shape[2]]\n        if cache is not None:\n",
)


def gradient_norms(out, *flags):
    return kit.logged(kit.tiny("riemann", out, PLAIN, *flags), "grad_norm")


def test_a_term_in_the_head_that_starts_at_zero_changes_the_training(monkeypatch):
    stock = gradient_norms("stock", "--grad-accum 1")
    ramp = '        self.calls = getattr(self, "calls", -1) + 1\n'
    z_loss = LOSS.rstrip() + " + self.calls * logits_NV.logsumexp(1).square().mean()\n"
    kit.fork("riemann", monkeypatch, LOSS, ramp + z_loss)
    forked = gradient_norms("forked", "--grad-accum 1")
    assert forked[0] == stock[0] and forked[1] != pytest.approx(stock[1], rel=1e-2)


def test_wrapping_cross_entropy_changes_the_training(monkeypatch):
    stock = gradient_norms("stock")
    plain = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda *args: 2 * plain(*args))
    assert gradient_norms("wrapped")[0] == pytest.approx(2 * stock[0])


@pytest.mark.parametrize("thread", ["", "--no-cpu-accel 0 --cpu-micro-step-every 2"])
def test_gradient_hooks_see_every_gradient_and_no_method_is_replaced(thread, monkeypatch):
    build, models = script.build_model, []

    def hooked(*args):
        model, cpu_thread = build(*args)
        models.append(model)
        for p in model.parameters():
            p.register_hook(lambda grad: 2 * grad)
        return model, cpu_thread

    stock = gradient_norms("stock", thread)
    monkeypatch.setattr(script, "build_model", hooked)
    assert gradient_norms("hooked", thread)[0] == pytest.approx(2 * stock[0])
    assert not [name for module in models[0].modules() for name in ("forward", "zero_grad") if name in vars(module)]


def test_the_docstring_s_z_loss_is_trained_and_logged_alike_with_and_without_the_thread(monkeypatch):
    stock = gradient_norms("stock")
    example = script._extra_losses.__doc__.strip().splitlines()[-1].replace("1e-4", "1")
    kit.fork("riemann", monkeypatch, '    """\n    return {}\n', f'    """\n{example}\n')
    assert gradient_norms("alone")[1] != pytest.approx(stock[1], rel=1e-3)
    gradient_norms("threaded", "--no-cpu-accel 0 --cpu-micro-step-every 2")
    for key in ("loss", "z_loss", "grad_norm"):
        assert kit.logged("threaded", key) == pytest.approx(kit.logged("alone", key), rel=1e-4)
    assert kit.logged("alone", "loss")[:2] == kit.logged("stock", "loss")[:2]
    assert kit.logged("alone", "z_loss")[0] == 0 < kit.logged("alone", "z_loss")[1]


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw", "muon"])
def test_frozen_and_unused_weights_stay_as_they_are(optimizer, monkeypatch):
    frozen = "self.layers[0], self.lm_head, self.word_embeddings"
    edit = f"{IN_MODEL}        nn.ModuleList([{frozen}]).requires_grad_(False)\n"
    kit.fork("riemann", monkeypatch, IN_MODEL, edit + "        self.layers[1].unused = nn.Linear(4, 4)\n")
    before = kit.weights("riemann", kit.tiny("riemann", "before", "--steps 0"))
    for stop in (2, 4):
        after = kit.weights("riemann", kit.tiny("riemann", "after", "--optimizer", optimizer, "--stop-at", stop))
    for name in before:
        assert after[name].equal(before[name]) == any(
            part in name for part in ("layers.0.", "lm_head", "word_", "unused")
        )


def test_a_fork_s_shape_is_kept_by_the_fork_and_refused_by_the_stock_script(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        kit.fork("riemann", patch, *WAVY)
        kit.tiny("riemann", "run", "--wavy 3 --stop-at 1")
        kit.run("riemann", "--continue run --stop-at 2")
        kit.run("riemann", "--out run --export export")
        assert "not GPT-2's" in capsys.readouterr().err
        assert kit.module("riemann").load("export").model.layers[0].waves.max() > 3.9
    for flags in ("--out run --generate a", "--out export --generate a", "--continue run", "--demo --init-from export"):
        assert "has the setting wavy" in kit.refused(capsys, "riemann", flags)


def test_an_edit_to_a_reader_rebuilds_the_cache_and_one_to_the_training_does_not(monkeypatch, capsys):
    def tokenizes(flags, *edits):
        kit.fork("riemann", monkeypatch, *edits)
        kit.tiny("riemann", "out", "--overwrite --data a.txt --steps 0 --cache-dir cache", flags)
        return "tokenizing 1 file" in capsys.readouterr().err

    Path("a.txt").write_text("Some made-up text.\n" * 20)
    assert tokenizes("")
    assert not tokenizes("--lr 0.5 --seed 1 --batch-size 1 --seq-len 8 --stage tiny1 --optimizer muon")
    assert not tokenizes("", LOSS, LOSS.replace("return", "return 2 *"))
    assert tokenizes("", "yield rest, True", "yield rest.lower(), True")
    new_flag = DATA_FLAG, f'    add("--other", 0, "a reader might use this")\n{DATA_FLAG}'
    assert [tokenizes(f"--other {value}", *new_flag) for value in (0, 0, 1)] == [True, False, True]


IN_LAYER = "        self.dropout = cfg.dropout\n"
BEFORE_CACHE = "        if cache is not None:\n"
NORMED = "        normed_BTC = self.input_layernorm(x_BTC)\n"
DESIGNS = {
    "multi-query": (
        IN_LAYER,
        IN_LAYER + '        self.attention.update({name: Linear(C, self.head_width) for name in ("key", "value")})\n',
    ),
    "qk-norm": (
        *(IN_LAYER, IN_LAYER + "        self.attention['key_norm'] = nn.LayerNorm(self.head_width)\n"),
        *(BEFORE_CACHE, "        k_BHTD = self.attention['key_norm'](k_BHTD)\n" + BEFORE_CACHE),
    ),
    "rms-norm": ("nn.LayerNorm(C)", "nn.RMSNorm(C)", "nn.LayerNorm(cfg.width)", "nn.RMSNorm(cfg.width)"),
    "rotary": (
        *("        self.position_embeddings = nn.Embedding(cfg.positions, cfg.width)\n", ""),
        *("        x_BTC = x_BTC + self.position_embeddings.weight[start : start + x_BTC.shape[1]]\n", ""),
        BEFORE_CACHE,
        "        angles = (start + torch.arange(x_BTC.shape[1]))[:, None] * 0.7 ** torch.arange(16).repeat(2)\n"
        "        signs = torch.arange(32) // 16 * 2 - 1\n"
        "        q_BHTD, k_BHTD = (x * angles.cos() + signs * x.roll(16, 3) * angles.sin() for x in (q_BHTD, k_BHTD))\n"
        + BEFORE_CACHE,
    ),
    "convolution": (
        *(IN_LAYER, IN_LAYER + "        self.conv = nn.Conv1d(C, C, 3, groups=C)\n"),
        *(NORMED, "        x_BTC = x_BTC + self.conv(F.pad(x_BTC.mT, (2, 0))).mT\n" + NORMED),
    ),
    "scalar-and-buffer": (
        IN_LAYER,
        IN_LAYER + "        self.gain = nn.Parameter(torch.tensor(0.5))\n"
        "        self.register_buffer('shift', torch.randn(C))\n",
        *(NORMED, "        normed_BTC = self.gain * self.input_layernorm(x_BTC) + self.shift\n"),
    ),
    "other-arithmetic": ("self.activation(self.mlp", "F.silu(self.mlp"),
}
DESIGN_FLAGS = "--data a.txt --multimodal 0 --no-cpu-accel --heads 2 --steps 4 --val-frac 0.2"


def use_fork(monkeypatch, *edits):
    """From here on, the script is train_mine.py."""
    Path("a.txt").write_text("".join(f"Line {n} of a made-up book.\n" for n in range(30)))
    monkeypatch.setitem(sys.modules, "train_riemann", kit.import_file(kit.write_fork("riemann", "mine", *edits)))


@pytest.mark.parametrize("recipe", ["--optimizer muon --quick-start", pytest.param("", marks=pytest.mark.slow)])
@pytest.mark.parametrize("design", DESIGNS)
def test_another_design_is_resumed_used_and_exported_and_is_no_gpt2(design, recipe, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        use_fork(patch, *DESIGNS[design])
        kit.tiny("riemann", "run", DESIGN_FLAGS, recipe, "--stop-at 2")
        kit.run("riemann", "--continue run")
        whole = kit.tiny("riemann", "whole", DESIGN_FLAGS, recipe)
        kit.assert_identical(kit.weights("riemann", "run"), kit.weights("riemann", whole))
        kit.run("riemann", "--out run --export export")
        run, export = map(kit.module("riemann").load, ("run", "export"))
        assert export.score("a.txt") == run.score("a.txt")

        model = kit.shake(export.model)
        [ids] = export.tokenizer.encode(["Line 1"])
        for _ in range(6):  # greedy, with no cache
            ids.append(int(model.lm_head(model.hidden(model.embed(torch.tensor([ids]))))[0, -1].argmax()))
        assert export.generate("Line 1", temperature=0, max_new=6) == export.tokenizer.core.decode(ids)
    for folder in ("run", "export"):
        assert "train_mine.py" in kit.refused(capsys, "riemann", "--score a.txt --out", folder)
        with pytest.raises(ValueError, match="riemann"):
            transformers.AutoConfig.from_pretrained(folder)


def test_a_new_parameter_keeps_its_initial_value(monkeypatch):
    use_fork(monkeypatch, IN_LAYER, IN_LAYER + "        self.scales = nn.Parameter(torch.ones(2, C))\n")
    fork = kit.module("riemann")
    assert (fork.Riemann(fork.parse_args(["--demo", "--width", "8"])).layers[0].scales == 1).all()


def test_a_sliding_window_that_ignores_the_cache_generates_as_it_trains(monkeypatch):
    attend = "self.attention_fn(q_BHTD, k_BHTD, v_BHTD, dropout_p=dropout, is_causal=causal)"
    mask = "torch.ones(q_BHTD.shape[2], q_BHTD.shape[2]).tril().triu(-23).bool()"
    use_fork(monkeypatch, attend, f"self.attention_fn(q_BHTD, k_BHTD, v_BHTD, {mask})")
    fork = kit.module("riemann")
    cfg = common.replace(fork.parse_args(kit.words("--demo --width 16 --max-new 30 --temperature 0")), vocab=50)
    model = kit.shake(fork.Riemann(cfg), 0.5).eval()
    ids = list(range(20))
    sampled = list(fork.sample(model, model.embed(torch.tensor([ids])), 64, common.Config(size=50, stops=()), cfg))
    for _ in range(30):
        ids.append(int(model.lm_head(model.hidden(model.embed(torch.tensor([ids]))))[0, -1].argmax()))
    assert sampled == ids[20:]


def test_a_fork_that_changes_only_the_training_exports_a_gpt2(monkeypatch):
    use_fork(monkeypatch, LOSS, LOSS.replace("targets_N)", "targets_N, label_smoothing=0.1)"))
    kit.run("riemann", "--export export --out", kit.tiny("riemann", "run", DESIGN_FLAGS))
    ids_BT = torch.randint(280, (2, 16))
    model = kit.module("riemann").load("run").model
    theirs = transformers.AutoModelForCausalLM.from_pretrained("export")(ids_BT).logits
    torch.testing.assert_close(model.lm_head(model.hidden(model.embed(ids_BT))), theirs)


@pytest.mark.parametrize("design", ["qk-norm", "rms-norm", "multi-query"])
def test_a_fork_tunes_a_stock_model_but_does_not_score_or_grow_it_as_its_own(design, monkeypatch, capsys):
    stock = kit.weights("riemann", kit.tiny("riemann", "stock", "--heads 2 --stop-at 1"))
    use_fork(monkeypatch, *DESIGNS[design])
    tuned = kit.weights("riemann", kit.tiny("riemann", "tuned", DESIGN_FLAGS, "--init-from stock --steps 0"))
    assert tuned["lm_head.weight"].equal(stock["lm_head.weight"])
    assert "differ between the two designs" in capsys.readouterr().err
    kit.refused(capsys, "riemann", "--out stock --score a.txt")
    grow = "--demo --grow-from tuned --stage tiny1"
    assert "cannot keep the logits" in kit.refused(capsys, "riemann", grow)


@pytest.mark.slow
def test_an_extra_loss_a_buffer_and_clipping_are_the_same_with_sharding(monkeypatch):
    example = script._extra_losses.__doc__.strip().splitlines()[-1].replace("1e-4", "1")
    kit.fork("riemann", monkeypatch, '    """\n    return {}\n', f'    """\n{example}\n', *WAVY)
    common.write(Path("fork/common.py"), kit.ROOT / "common.py")
    flags = kit.TINY["riemann"], PLAIN, "--force-cpu-accel 0 --wavy 1 --clip 0.1"
    kit.shell("riemann", *flags, "--fsdp --grad-accum 1 --out sharded", launcher=kit.torchrun(2))
    kit.run("riemann", *flags, "--out plain")
    for key in ("loss", "z_loss", "grad_norm"):
        assert kit.logged("sharded", key) == pytest.approx(kit.logged("plain", key), rel=1e-4)
