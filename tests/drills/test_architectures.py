"""Forks that change the model, each made by editing a copy's text, work from the first step to a shared export."""

import json
import shutil
import signal
from pathlib import Path

import kit
import pytest
import victim

import common

IN_LAYER = "        self.dropout = cfg.dropout\n"
BEFORE_CACHE = "        if cache is not None:\n"
ROTATE = """def rotate(x_BHTD, inv_freq, start):
    angles = torch.arange(start, start + x_BHTD.shape[2])[:, None] * inv_freq
    a, b = x_BHTD.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], dim=-1)


"""
FLAGS = {"riemann": "--heads 2", "voxcpm": "--lora {}"}  # several heads; and a full tune, so that every layer trains
# Each fork's edits: an old text, then the new one. A layer whose name starts with "added" is the fork's own.
FORKS = {
    "chargclm-layer": (
        "        self.up = ",
        "        self.added = nn.Conv1d(C, C, 3)\n        self.up = ",
        "        hidden = F.gelu(",
        "        x_BTC = x_BTC + self.added(F.pad(x_BTC.mT, (2, 0))).mT\n        hidden = F.gelu(",
    ),
    "chargclm-norm": ("nn.LayerNorm(", "nn.RMSNorm("),
    "riemann-multi-query": (
        IN_LAYER,
        IN_LAYER + "        self.attention.update({name: Linear(C, self.head_width) for name in ('key', 'value')})\n",
        "self.attend(q_BHTD, k_BHTD, v_BHTD)",
        "self.attend(q_BHTD, *(x.expand(-1, q_BHTD.shape[1], -1, -1) for x in (k_BHTD, v_BHTD)))",
    ),
    "riemann-qk-norm": (
        IN_LAYER,
        IN_LAYER + "        self.added_query_norm = nn.LayerNorm(self.head_width)\n"
        "        self.added_key_norm = nn.LayerNorm(self.head_width)\n",
        BEFORE_CACHE,
        "        q_BHTD, k_BHTD = self.added_query_norm(q_BHTD), self.added_key_norm(k_BHTD)\n" + BEFORE_CACHE,
    ),
    "riemann-rms-norm": ("nn.LayerNorm(", "nn.RMSNorm("),
    "riemann-rotary": (
        "class Layer(",
        ROTATE + "class Layer(",
        IN_LAYER,
        IN_LAYER + "        self.inv_freq = nn.Buffer(1e-4 ** torch.linspace(0, 1, self.head_width // 2))\n",
        BEFORE_CACHE,
        "        q_BHTD, k_BHTD = (rotate(x, self.inv_freq, start) for x in (q_BHTD, k_BHTD))\n" + BEFORE_CACHE,
        "        self.position_embeddings = nn.Embedding(cfg.positions, cfg.width)\n",
        "",
        "        x_BTC = x_BTC + self.position_embeddings.weight[start : start + x_BTC.shape[1]]\n",
        "",
    ),
    "riemann-layer": (
        IN_LAYER,
        IN_LAYER + "        self.added = nn.Conv1d(C, C, 3)\n",
        "        hidden = self.activation(",
        "        x_BTC = x_BTC + self.added(F.pad(x_BTC.mT, (2, 0))).mT\n        hidden = self.activation(",
    ),
    "armt-layer": (
        "        self.n3 = ",
        "        self.added = nn.Linear(C, C)\n        self.n3 = ",
        "self.ffn(self.n3(x_BTC))",
        "self.ffn(self.n3(x_BTC)) * self.added(x_BTC).sigmoid()",
    ),
    "armt-norm": ("nn.RMSNorm(", "nn.LayerNorm("),
    "voxcpm-layer": (
        "        self.stop_proj = ",
        "        self.added = nn.Linear(H, H)\n        self.stop_proj = ",
        "self.stop_proj(",
        "nn.Sequential(self.added, self.stop_proj)(",
    ),
    "voxcpm-norm": ("nn.RMSNorm(", "nn.LayerNorm("),
    "tabulm-layer": (
        "        self.norm2 = ",
        "        self.added = nn.Linear(C, C)\n        self.norm2 = ",
        "        hidden = F.dropout(F.gelu(",
        "        x_NC = x_NC * self.added(x_NC).sigmoid()\n        hidden = F.dropout(F.gelu(",
    ),
    "tabulm-norm": ("nn.LayerNorm(", "nn.RMSNorm("),
}


def write_fork(name, *edits):
    shutil.copy(kit.ROOT / "common.py", kit.write("fork/common.py", ""))
    shutil.copytree(kit.ROOT / "extras", "fork/extras", ignore=shutil.ignore_patterns("__pycache__"))
    return kit.write_fork(name, "mine", *edits)


def results(script, name, model):
    """What the model scores, and what it writes, says or answers."""
    score = json.loads(victim.run(script, "--out", Path(model), kit.SCORE[name]))
    used = victim.run(script, "--out", Path(model), kit.USES[name][0]).strip()
    assert used
    if name == "voxcpm":
        return score["tuned"], Path(used).read_bytes()
    return score, used


@pytest.mark.slow
@pytest.mark.parametrize("fork", FORKS)
def test_a_fork_trains_is_killed_resumes_is_scored_used_and_exported(fork, tiny_runs, capsys):
    name = fork.split("-")[0]
    script = write_fork(name, *FORKS[fork])
    kit.write_inputs()
    stock = tiny_runs(name, FLAGS.get(name, ""))
    train = script, kit.TINY[name], FLAGS.get(name, ""), "--save-minutes 1e-9 --out"
    victim.run(*train, "whole")
    victim.run(*train, "run", fatal_change=2, changes_to="step_0000004", status=-signal.SIGKILL)
    early = {key: tensor.clone() for key, tensor in kit.weights(name, "run").items()}
    victim.run(*train, "run")
    assert "resuming from run/step_0000003" in victim.said()
    weights = kit.weights(name, "run")
    kit.assert_identical(weights, kit.weights(name, "whole"))
    assert kit.logged("run", "loss") != kit.logged(stock, "loss")
    added = [key for key in weights if "added" in key and key.endswith("weight")]
    assert bool(added) == ("added" in "".join(FORKS[fork]))
    assert not any(weights[key].equal(early[key]) for key in added)

    expected = results(script, name, "run")
    victim.run(script, "--out run --export export")
    for flags in ("--continue run", f"--out run {kit.SCORE[name]}", f"--out export {kit.USES[name][0]}"):
        assert "train_mine.py" in kit.refused(capsys, name, flags)
    start = "--pretrained_path" if name == "voxcpm" else "--init-from"
    assert "train_mine.py" in kit.refused(capsys, name, kit.TINY[name], "--out next", start, "export")

    if fork.endswith("-layer"):  # a stock model can be tuned with the new layer
        victim.run(*train, "tuned --stop-at 1", start, stock)

    for folder in ("fork", "run", "whole"):
        shutil.rmtree(folder)
    shutil.move("export", "elsewhere")
    assert results("elsewhere/train_mine.py", name, "elsewhere") == expected
    assert common.load_optional(Path("elsewhere/config.json")).get("model_type") != "gpt2"


@kit.drill
def test_a_stock_model_opens_in_a_fork_and_another_fork_s_does_not(name, trained):
    script = write_fork(name)
    assert results(script, name, "run") == results(kit.source(name), name, "run")
    victim.run(script, "--continue run --stop-at 9", kit.STEPS[name](12))
    assert "train_mine.py" in victim.refused(shutil.copy(script, "fork/train_other.py"), "--continue run")
