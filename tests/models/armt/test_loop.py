import io
import math
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch

import common
import train_armt as script

spec = kit.import_file(kit.ROOT / "benchmarks/armt/plain.py")


def test_the_steps_are_those_of_the_plain_loop_across_the_stage_change(parts):
    flags = "--dropout 0 --quick-start 0 --lr 1e-3 --wd 0.5 --enc-warmup 3 --enc-lr-mult 0.5"
    flags += " --final-lr-frac 0.1 --clip 0.5 --mix kanji:3,digits:1"
    ours = kit.weights("armt", kit.tiny("armt", "out", flags))

    (cfg, source, target), device = parts, kit.device()
    vars(cfg).update(dropout=0, mix="kanji:3,digits:1")
    torch.manual_seed(cfg.seed)
    model = script.ARMT(cfg, script.pretrained_encoder(cfg.encoder, source.config), len(target.ids)).train()
    plain = ("emb.", "pos.", "null", "fusion.gamma", "fusion.logits")
    groups = [
        {"params": [p], "name": name, "weight_decay": 0.5 * (p.ndim > 1 and not name.startswith(plain))}
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98))
    sources, weights = script.open_corpora(cfg, source, [])
    sampler = script.Sampler(sources, weights, cfg.seed, 60, 24)
    for step in range(8):
        lr = 1e-3 * min(1, (step + 1) / 2) * (0.1 + 0.45 * (1 + math.cos(math.pi * step / 8)))
        for group in optimizer.param_groups:
            group["lr"] = lr * 0.5 * min(1, max(0, step - 3) / 3) if group["name"].startswith("encoder.") else lr
        for _ in range(2):
            batch = script.fetch_batch(next(sampler), sources, source, target, device, step < 4)
            (spec.plain_loss(model, batch, 0.1, step < 4)[0] / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours, model.state_dict(), atol=2e-5, rtol=0)
    assert kit.logged("out", "stage") == [*"AAAABBBB"]
    keys = "step stage loss nll lr enc_lr grad_norm tgt_tok_s rows_s rows_per_step mix epochs gamma_abs depth_entropy"
    assert set(kit.log("out", "loss")[0]) == {*keys.split(), "seconds"}
    assert set(kit.log("out")[-1]) == {"step", "val_loss", "dev_nll", "dev_chrf", "examples"}


def test_a_sparse_gradient_takes_adamw_s_dense_steps():
    ours, theirs = (torch.nn.Parameter(table.clone()) for table in [torch.randn(100, 24)] * 2)
    optimizers = (
        script.AdamW([ours], 0.1, weight_decay=0.3, fused=True),
        torch.optim.AdamW([theirs], 0.1, weight_decay=0.3),
    )
    for ids in torch.randint(100, (20, 3)):  # first a few rows are live, and in the end over a quarter
        for table, optimizer in zip((ours, theirs), optimizers, strict=True):
            torch.nn.functional.embedding(ids.repeat(2), table, sparse=table is ours).sin().sum().backward()
            norm = kit.device().gradient_norm(optimizer)
            torch.nn.utils.clip_grads_with_norm_([table], 0.5, norm)
            grad = table.grad
            optimizer.step()
            assert table.grad is grad
            optimizer.zero_grad()
        torch.testing.assert_close((ours, optimizers[0].state[ours]), (theirs, optimizers[1].state[theirs]))


def test_a_fork_s_stock_optimizer_gets_dense_gradients_in_stage_b(monkeypatch):
    def stock(cfg, model):
        return torch.optim.Adam([{"params": model.parameters(), "kind": "dec"}])

    monkeypatch.setattr(script, "make_optimizer", stock)
    assert kit.logged(kit.tiny("armt", "out"), "stage") == [*"AAAABBBB"]


def test_stage_a_leaves_the_encoder_alone_and_done_waits_for_the_end(parts):
    pretrained = common.load(Path(parts[0].encoder, "model.safetensors"))

    def untouched(*flags):
        weights = kit.weights("armt", kit.tiny("armt", "out", *flags))
        return [torch.equal(weights[f"encoder.{name}"], tensor) for name, tensor in pretrained.items()]

    assert all(untouched("--max-steps-this-run 4")) and not Path("out/done.json").exists()
    assert not any(untouched())
    best = max(kit.logged("out", "dev_chrf"))
    assert common.load(Path("out/done.json")) == {"step": 8, "best_dev_chrf": best}
    assert common.load(Path("out/best.pt"))["best"] == best
    kit.tiny("armt", "out", "--steps 12 --stop-at 9")
    assert not Path("out/done.json").exists()


@pytest.mark.parametrize("fusion", [0, 1])
def test_cached_encoder_states_train_alike_and_resume_exactly(fusion, capsys):
    flags = f"--fusion {fusion} --mix kanji --max-tokens 2000 --pool 500 --cache-encoder"
    whole = kit.weights("armt", kit.tiny("armt", "whole", flags))
    assert "GiB of encoder states" in capsys.readouterr().err
    plain = kit.tiny("armt", "plain", flags, "0")
    assert kit.logged("whole", "loss") == pytest.approx(kit.logged(plain, "loss"), abs=2e-3)
    kit.tiny("armt", "out", flags, "--stop-at 2")
    kit.assert_identical(kit.weights("armt", kit.tiny("armt", "out", flags)), whole)


def test_a_table_starts_the_embeddings_also_under_resume():
    torch.save({"shared.weight": (table := torch.randn(400, 64))}, "table.pt")
    rows = kit.weights("armt", kit.tiny("armt", "out", "--resume --emb-table table.pt --lr 0 --stop-at 1"))[
        "emb.weight"
    ]
    kit.assert_identical(rows, table[: len(rows)])


def test_a_run_translates_and_adapts_with_nothing_beside_it(capsys, monkeypatch):
    kit.tiny("armt", "out", "--cache-dir cache")
    shutil.rmtree("cache")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"十二\n\n{'七' * 600}\r\n十二".encode())))
    Path("wanted").write_text("twelve\n\nseven\ntwelve\n")
    capsys.readouterr()
    kit.run("armt", "--out out --translate - --beam 2 --reference wanted")
    out, err = capsys.readouterr()
    assert len(lines := out.splitlines()) == 4 and lines[1] == "" and lines[0] == lines[3] != ""
    assert "chrF2|nrefs:1" in err and "BLEU|nrefs:1" in err and "1 cut(s) fall inside" in err

    Path("new.tsv").write_text("".join(f"{n}\tnumber {n}\n" for n in range(50)))
    kit.run("armt", "--init-from out --prepare new=new.tsv")
    for stop in (1, 2):
        kit.run("armt", "--init-from out --out next --steps 2 --lr 0 --resume --eval-n 1 --stop-at", stop)
    kit.assert_identical(kit.weights("armt", "next"), common.load(Path("out/best.pt"))["model"])


@pytest.mark.slow
def test_a_signal_ends_a_translation_after_the_batches_that_have_begun():
    kit.tiny("armt", "out", "--stop-at 1")
    Path("lines").write_text("".join(f"十{n}\n" for n in range(2000)))  # eight batches or more
    slow = "lambda *_: (print('batch', flush=True), os.kill(os.getpid(), signal.SIGTERM), time.sleep(1))"
    code = f"import os, signal, time, train_armt as s; s.torch.set_num_threads(2); s.search = {slow}; s.main()"
    flags = "--device", "cpu", "--out", Path("out").resolve(), "--translate", Path("lines").resolve()
    done = subprocess.run([sys.executable, "-c", code, *flags], cwd=kit.ROOT, timeout=120, capture_output=True)
    assert done.returncode == 143 and done.stdout.count(b"batch") <= 4
