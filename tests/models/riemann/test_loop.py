import threading
from pathlib import Path

import kit
import pytest
import torch
import transformers
from transformers.optimization import Adafactor

import common
import train_riemann as script

BASE = "--stage tiny0 --data-dir data --tokenizer bpe:270 --seq-len 12 --batch-size 2 --dropout 0"
VIDEO = "--multimodal --multimodal-every 2 --multimodal-data clips.jsonl"
TEXT = "".join(f"Line {n} of a made-up book.\n" for n in range(60))


@pytest.fixture(autouse=True)
def _data(_clean_start, monkeypatch):
    common.write(Path("data/pretrain_corpus.txt"), TEXT.encode())
    clips = script.load_clips(script.Config(multimodal_data=None))
    monkeypatch.setattr(script, "load_clips", lambda _: clips)


def train(out, *flags):
    kit.run("riemann", BASE, "--out", out, *flags)
    return kit.weights("riemann", out)


def test_the_steps_are_those_of_the_plain_loop():
    ours, flags = train("out", VIDEO, "--grad-accum 3"), kit.words(BASE, VIDEO)
    torch.manual_seed(42)
    model, adapter = script.Riemann(common.replace(script.parse_args(flags), vocab=270)), script.VideoPrefix(64)
    first = script.to_gpt2({name: p.detach().clone() for name, p in model.named_parameters()}, 2)
    optimizer = Adafactor([*model.parameters(), *adapter.parameters()], warmup_init=True)
    tokenizer, (frames, captions, _) = transformers.AutoTokenizer.from_pretrained("out"), script.load_clips(flags)
    ids, step = torch.tensor([*tokenizer.encode(TEXT), tokenizer.eos_token_id]), 0
    for micro_step, ids_BT in enumerate(ids.unfold(0, 12, 12).split(2), 1):
        (model(ids_BT)[0] / 3).backward()
        if micro_step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) % 2 == 0:
                clip = (step // 2 - 1) % 3
                (model(torch.tensor([tokenizer.encode(captions[clip])]), adapter(frames[clip]))[0] / 3).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert common.load(Path("out/training_state.json"))["global_step"] == step > 5
    for name, theirs in script.to_gpt2(model.state_dict(), 2).items():
        if "c_attn.bias" not in name:  # the keys' bias has a gradient of pure rounding noise
            assert (ours[name] - theirs).norm() < 0.02 * (theirs - first[name]).norm(), name
    assert kit.logged("out", "lr")[:4] == pytest.approx([1e-6, 2e-6, 4e-6, 5e-6])


@pytest.mark.parametrize(("every", "accum"), [(2, 4), (3, 2), (1, 2)])
def test_a_run_with_the_thread_equals_one_without_and_resumes_exactly(every, accum):
    flags = f"{VIDEO} --lr 1e-3 --max-steps 5 --grad-accum {accum} --cpu-micro-step-every {every}"
    plain, threaded = train("plain", flags), train("threaded", flags, "--force-cpu-accel")
    assert kit.logged("threaded", "loss") == pytest.approx(kit.logged("plain", "loss"), abs=1e-5)
    torch.testing.assert_close(
        *({k: v for k, v in w.items() if v.ndim > 1} for w in (threaded, plain)), atol=1e-5, rtol=0
    )
    expected = [sum(m % every == 0 for m in range(s * accum + 1, (s + 1) * accum + 1)) for s in range(5)]
    assert kit.logged("threaded", "cpu_micro_steps") == expected
    train("resumed", flags, "--force-cpu-accel --stop-at 2")
    kit.assert_identical(train("resumed", flags, "--force-cpu-accel --resume"), threaded)


def test_the_two_threads_overlap(monkeypatch):
    meeting, forward, names = threading.Barrier(2, timeout=20), script.Riemann.forward, []

    def waiting(model, ids_BT):
        names.append(threading.current_thread().name)
        if len(names) in (2, 3):  # neither can pass unless the other is inside its own micro-batch
            meeting.wait()
        return forward(model, ids_BT)

    monkeypatch.setattr(script.Riemann, "forward", waiting)
    train("out", "--force-cpu-accel --cpu-micro-step-every 2 --grad-accum 3 --max-steps 1")
    assert names[1] != names[2]


def test_an_error_in_the_thread_ends_the_run(monkeypatch):
    monkeypatch.setattr(script.Riemann, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("out", "--force-cpu-accel --cpu-micro-step-every 1")


def test_a_run_grows_and_opens_as_a_stock_gpt2():
    train("small", "--lr 1e-2 --epochs 9 --max-steps 50")
    losses = kit.logged("small", "loss")
    assert losses[-1] < 0.5 * losses[0]
    kit.run("riemann", "--stage tiny1 --grow-from small --checkpoint-root root --max-steps 0 --seq-len 12")
    ids_BT, ours = torch.randint(270, (2, 12)), script.load("small").model
    for folder in ("small", "root/tiny1"):
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert type(stock) is transformers.GPT2LMHeadModel
        torch.testing.assert_close(
            stock(ids_BT).logits, ours.lm_head(ours.hidden(ours.embed(ids_BT))), atol=1e-4, rtol=0
        )


def test_mistakes_name_their_remedy(capsys):
    assert "tiny0, tiny1, stage0_124m" in kit.refused(capsys, "riemann", "--stage big")
    assert "--init-from gpt2, or --no-pretrained-init" in kit.refused(capsys, "riemann", "")
    assert "lower --grad-accum" in kit.refused(capsys, "riemann", BASE, "--grad-accum 500")
    train("big", "--stage tiny1 --max-steps 0")
    assert "smaller stage" in kit.refused(capsys, "riemann", BASE, "--grow-from big")
    Path("data/pretrain_corpus.txt").write_text(TEXT + "More.")
    assert "data was" in kit.refused(capsys, "riemann", BASE, "--stage tiny1 --out big --resume")


def test_too_little_memory_is_said_before_the_first_step(capsys, monkeypatch):
    monkeypatch.setattr(script, "memory_gib", lambda _: 0.1)
    train("out", "--max-steps 1")
    assert "may run out of memory" in capsys.readouterr().err.split("step 1/")[0]


def test_the_ladder_is_listed(capsys):
    kit.run("riemann", "--list-stages")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 13 and lines[1].endswith("yes") and lines[-1].endswith("no")


def test_a_short_run_with_the_relative_step_is_told_to_set_a_learning_rate(capsys):
    train("relative", "--max-steps 1")
    assert "inside the warm-up of Adafactor's relative step" in capsys.readouterr().err
    train("fixed", "--max-steps 1 --lr 1e-3")
    assert "warm-up" not in capsys.readouterr().err


def test_bf16_takes_nearly_the_same_steps():
    for precision in ("fp32", "bf16"):
        train(precision, VIDEO, "--max-steps 3 --lr 1e-3 --val-frac 0.1 --precision", precision)
    assert kit.logged("bf16", "val_loss") == pytest.approx(kit.logged("fp32", "val_loss"), rel=0.02)


@pytest.mark.parametrize("resume", ["--resume", "--continue runs/riemann"])
def test_a_resume_that_names_no_stage_finds_the_only_run(resume, capsys):
    flags = "--lr 1e-2 --epochs 3 --steps 4"
    kit.run("riemann", BASE, flags, "--stop-at 2")
    kit.run("riemann", resume)
    kit.assert_identical(kit.weights("riemann", "runs/riemann/tiny0"), train("whole", flags))
    kit.run("riemann", BASE, "--stage tiny1 --steps 0 --resume")
    assert "several runs (tiny0, tiny1)" in kit.refused(capsys, "riemann", resume)
    kit.run("riemann", resume, "--stage tiny0")


def test_width_layers_and_heads_make_the_model_and_stay_with_it(capsys):
    kit.run("riemann", "--seq-len 12 --tokenizer bpe:270 --width 24 --layers 3 --heads 4 --steps 1 --out out")
    config = transformers.AutoConfig.from_pretrained("out")
    assert (config.n_embd, config.n_layer, config.n_head) == (24, 3, 4)
    kit.run("riemann", "--continue out --steps 2")
    kit.run("riemann", "--seq-len 12 --grow-from out --width 36 --layers 3 --steps 0 --out grown")
    assert script.load("grown").cfg.heads == 6
    assert "its heads is 4, not 2" in kit.refused(capsys, "riemann", "--continue out --steps 3 --heads 2")
    assert "cannot be split into 5 heads" in kit.refused(capsys, "riemann", BASE, "--heads 5")


def test_a_stage_overrides_the_preset_s_depth_and_a_flag_overrides_both():
    commands = "", "--stage stage1", "--stage stage1 --layers 5"
    assert [script.parse_args(kit.words("--preset laptop", flags)).layers for flags in commands] == [2, 24, 5]


def test_the_log_counts_tokens_through_a_resume():
    train("out", "--steps 4 --stop-at 2 --grad-accum 3")
    kit.run("riemann", "--continue out")
    assert kit.logged("out", "tokens") == [72, 144, 216, 288]


def test_many_passes_over_a_short_text_train_on_every_token_alike_and_the_plan_counts_them(monkeypatch, capsys):
    Path("data/pretrain_corpus.txt").write_text("abcdefghijklmnopqrstuvwxyz01234567\n")  # three sequences of 10, and 6
    seen, forward = [], script.Riemann.forward
    monkeypatch.setattr(script.Riemann, "forward", lambda model, ids: seen.append(ids.flatten()) or forward(model, ids))
    train("out", "--tokenizer bpe:257 --seq-len 10 --epochs 6 --shuffle")
    assert torch.cat(seen).unique(return_counts=True)[1].tolist() == [5] * 36
    assert "12 steps, 5 passes" in capsys.readouterr().err


def test_growing_without_training_adds_no_trained_positions():
    kit.tiny("riemann", "small", "--seq-len 12 --multimodal 0")
    kit.run("riemann", kit.TINY["riemann"], "--multimodal 0 --grow-from small --seq-len 32 --steps 0 --out grown")
    assert script.load("grown").trained_len == script.load("small").trained_len == 11
