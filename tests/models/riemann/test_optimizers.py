import kit
import pytest
import torch

import train_riemann as script


def test_muon_agrees_with_pytorch_s_muon_and_adamw():
    first = [torch.randn(shape) for shape in ((8, 24), (24, 8), (24, 8), (5, 3))]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in first] for _ in range(2))
    optimizers = [
        script.Muon([{"params": ours[:3], "muon": True}, {"params": ours[3:]}], 0.1, weight_decay=0.1),
        torch.optim.Muon(theirs[:3], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.1, weight_decay=0.1),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)  # theirs works in bfloat16; a step moves by 2e-2


def test_only_adafactor_is_sharded_and_a_run_keeps_its_optimizer(capsys):
    assert "use adafactor" in kit.refused(capsys, "riemann", "--fsdp --optimizer muon")
    kit.tiny("riemann", "out", "--stop-at 1 --optimizer adamw")
    assert "optimizer was AdamW, is Adafactor" in kit.refused(capsys, "riemann", "--continue out --optimizer adafactor")


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [1, 2, 2, 1.5, 1, 0.5]), ("cosine", [1, 2, 2, 1.707, 1, 0.293]), ("constant", [1, 2, 2, 2, 2, 2])],
)
def test_the_schedules(schedule, expected):
    cfg = script.parse_args(["--lr", "2", "--warmup", "2", "--schedule", schedule])
    assert [script.learning_rate(cfg, step, 6) for step in range(6)] == pytest.approx(expected, abs=1e-3)


def test_the_sqrt_schedule_is_the_linear_one_with_an_early_drop():
    linear, sqrt = (script.parse_args(["--lr", "2", "--schedule", name]) for name in ("linear", "sqrt"))
    ratios = [script.learning_rate(sqrt, step, 999) / script.learning_rate(linear, step, 999) for step in (9, 199, 799)]
    assert ratios == pytest.approx([1, 0.5, 0.25])


def test_a_schedule_is_refused_where_it_would_do_nothing(capsys):
    assert "give an --lr" in kit.refused(capsys, "riemann", "--demo --lr 0 --schedule constant")


@pytest.mark.parametrize(("clip", "expected"), [(0, None), (1e6, None), (0.01, 0.01)])
def test_clipping_bounds_the_gradient_of_text_and_video_steps_and_the_log_has_the_norm_before(
    clip, expected, monkeypatch
):
    norms = []

    def note_norm(optimizer):
        norms.append(float(kit.device().gradient_norm(optimizer)))

    monkeypatch.setattr(script.Adafactor, "step", note_norm)
    logged = kit.logged(kit.tiny("riemann", "out", "--stop-at 3 --clip", clip), "grad_norm")
    assert len(norms) == 4 and min(logged) > 0.1
    assert norms[:3] == pytest.approx(logged) if expected is None else norms == pytest.approx([expected] * 4, rel=1e-3)
