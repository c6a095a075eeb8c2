import math
import string
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import common
import train_chargclm as script

SMALL = "--data book.txt --width 8 --blocks 2 --context 16 --global-taps 20 --val-blocks 1"
TEXT = "".join(f"Line {n} of a made-up book.\n" for n in range(15))


@pytest.fixture(autouse=True)
def _book(_clean_start):
    Path("book.txt").write_text(TEXT)


@pytest.mark.parametrize("cap", [500, 5])
def test_the_steps_are_those_of_the_plain_loop(cap):
    flags = f"{SMALL} --epochs 3 --micro-batch-size 3 --grad-accum 3 --steps-per-epoch {cap} --lr 1e-2"
    kit.run("chargclm", flags)

    torch.manual_seed(42)
    model = script.ChatGCLM(script.parse_args(kit.words(flags)), 103)
    ids = torch.tensor([string.printable.index(c) + 3 for c in TEXT + "\n"] + [2])
    train, val = (part.unfold(0, 17, 16) for part in ids.tensor_split([int(len(ids) * 0.95)]))
    assert len(train) % 3 and math.ceil(len(train) / 3) % 3  # a short last micro-batch, in a short last step
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3, eta_min=1e-5)

    def loss(rows):
        return F.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:])

    val_losses = []
    for epoch in range(3):
        batches, waiting = train[np.random.default_rng([42, epoch]).permutation(len(train))].split(3)[:cap], 0
        for rows in batches:
            waiting += 1
            (loss(rows) / (waiting if rows is batches[-1] else 3)).backward()
            if waiting == 3 or rows is batches[-1]:
                optimizer.step()
                optimizer.zero_grad()
                waiting = 0
        val_losses.append(loss(val).item())
        schedule.step()
    torch.testing.assert_close(kit.weights("chargclm", "runs/chargclm"), model.state_dict(), atol=2e-5, rtol=0)
    assert kit.logged("runs/chargclm", "val_loss") == pytest.approx(val_losses, abs=1e-5)


@pytest.mark.parametrize(
    ("device", "flags", "expected"),
    [
        ("cuda", "", (8, 4, 4096, 500)),
        ("cpu", "", (4, 8, 512, 48)),
        ("mps", "", (1, 32, 512, 18)),
        ("cpu", "--micro-batch-size 8 --seq-len 4096 --steps-per-epoch 500", (8, 4, 4096, 500)),
        ("cpu", "--grad-accum 2", (4, 2, 512, 48)),
        ("mps", "--preset laptop", (16, 1, 128, 350)),
    ],
)
def test_small_devices_shrink_only_what_nobody_gave(device, flags, expected):
    cfg = script.parse_args(kit.words(flags))
    script.fit_to_device(cfg, device)
    assert (cfg.micro_batch_size, cfg.grad_accum, cfg.seq_len, cfg.steps_per_epoch) == expected


@pytest.mark.parametrize("shifted", [False, True])
def test_shifted_windows_move_with_the_epoch_and_stay_inside_the_training_text(shifted, monkeypatch):
    loss, epochs = script.ChatGCLM.loss, []

    def spy(model, x_BT, y_BT):
        if model.training:
            assert x_BT[:, 1:].equal(y_BT[:, :-1])
            rows = torch.cat([x_BT[:, :1], y_BT], dim=1).tolist()
            epochs.append({"".join(string.printable[i - 3] for i in row) for row in rows})
        return loss(model, x_BT, y_BT)

    monkeypatch.setattr(script.ChatGCLM, "loss", spy)
    kit.run("chargclm", SMALL, f"--epochs 4 --batch-size 99 --val-frac 0.2 --shift-windows {shifted}")
    assert len(epochs) == 4 and len(set(map(frozenset, epochs))) == (4 if shifted else 1)
    assert all(window in TEXT[: int((len(TEXT) + 2) * 0.8)] for windows in epochs for window in windows)


def test_the_reference_s_files_are_written():
    kit.run("chargclm", SMALL, "--epochs 1")
    count = sum(tensor.numel() for tensor in kit.weights("chargclm", "runs/chargclm").values())
    assert Path(f"runs/chargclm/Turing_{count / 1000:.1f}K.pt").exists()
    vocab = dict(vocab_size=103, PAD_ID=0, SEP_ID=1, EOS_ID=2, CHARS=string.printable)
    assert common.load(Path("runs/chargclm/vocab_map.pt")) == vocab


def test_a_short_validation_split_is_never_a_loss_of_zero():
    kit.run("chargclm", SMALL, "--epochs 1 --val-frac 0.01 --out short")
    kit.run("chargclm", SMALL, "--epochs 1 --val-frac 0 --out none")
    assert kit.logged("short", "val_loss")[0] > 1
    assert kit.logged("none", "val_loss") == []


def test_fine_tuning_takes_the_weights_and_sizes_and_nothing_else(capsys):
    kit.run("chargclm", SMALL, "--epochs 2 --out first")
    Path("other.txt").write_text(TEXT.upper())
    kit.run("chargclm", "--data other.txt --init-from first --out second --epochs 1 --lr 0 --min-lr 0")
    kit.assert_identical(kit.weights("chargclm", "second"), kit.weights("chargclm", "first"))
    assert kit.log("second", "loss")[0]["step"] == 1
    assert "width is 8" in kit.refused(capsys, "chargclm", "--data other.txt --init-from first --width 9")


def test_resuming_on_changed_text_is_refused(capsys):
    kit.run("chargclm", SMALL, "--epochs 1")
    Path("book.txt").write_text(TEXT.replace("Line 3", "Line 4"))
    assert "data was" in kit.refused(capsys, "chargclm", SMALL, "--epochs 2")


def test_a_finished_run_can_be_made_longer_and_then_writes(capsys):
    kit.run("chargclm", SMALL, "--epochs 1")
    kit.run("chargclm", SMALL, "--epochs 3")
    assert len(kit.logged("runs/chargclm", "val_loss")) == 3
    capsys.readouterr()
    kit.run("chargclm", "--generate Liné --max-new 40 --top-k 5")
    text = capsys.readouterr().out
    assert text.startswith("Liné") and len(text) == 45


@pytest.mark.parametrize("size", [2, 5, 7])
def test_a_resume_with_another_batch_size_sees_each_window_once(size, monkeypatch):
    cut_windows, seen = script.cut_windows, []
    monkeypatch.setattr(script, "cut_windows", lambda *args: seen.extend(args[1]) or cut_windows(*args))
    flags = SMALL, "--epochs 1 --val-frac 0 --grad-accum 1"
    kit.run("chargclm", *flags, "--batch-size 3 --stop-at 1")
    kit.run("chargclm", *flags, "--batch-size", size)
    assert sorted(seen) == list(range((len(TEXT) + 1) // 16))


def test_sampling_is_random_unless_a_seed_is_given(capsys):
    kit.run("chargclm", SMALL, "--epochs 1")
    model = script.load("runs/chargclm")
    assert len({model.generate("Line", max_new=30, temperature=1) for _ in range(5)}) == 5
    capsys.readouterr()
    for _ in range(2):
        kit.run("chargclm", "--generate Line --max-new 30 --seed 3")
    assert capsys.readouterr().out == 2 * (model.generate("Line", max_new=30, seed=3) + "\n")


def test_short_convolutions_on_a_cpu_stay_in_float32_as_the_bf16_kernel_can_hang():
    with kit.device("bf16").autocast():
        assert script.causal_conv(torch.randn(2, 20, 16), torch.randn(16, 16)).dtype == torch.float32


def test_a_size_that_contradicts_the_model_is_refused_when_using_it(capsys):
    kit.run("chargclm", SMALL, "--epochs 1")
    assert "global_taps is 20, not 4" in kit.refused(capsys, "chargclm", "--score book.txt --global-taps 4")
