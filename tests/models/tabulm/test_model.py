import kit
import numpy as np
import pytest
import torch

import train_tabulm as script

plain = kit.import_file(kit.ROOT / "tests/models/tabulm/plain.py")


@pytest.mark.parametrize(
    ("start", "matrix", "grads", "expected"),
    [
        ([1, -2, 3], True, [[0.1, 0.2, -0.3]], [0.77678247, -2.21388641, 3.21077603]),
        ([1, -2, 3], True, [[0.1, 0.2, -0.3], [-0.2, 0.1, 0.4]], [0.91800895, -2.57462644, 3.12100201]),
        ([30, 40], True, [[1, -1]], [29.04348302, 40.29167664]),
        ([0, 0], True, [[0.5, -0.25]], [-0.07070968, 0.07070868]),
        ([0, 0], True, [[0.5, -0.25]] * 2, [-0.07778063, 0.07777956]),
        ([0, 0], False, [[0.5, -0.25]] * 2, [-0.16618731, 0.16618535]),
    ],
)
def test_lamb_gives_upstream_s_values(start, matrix, grads, expected):
    w, idle = torch.tensor([start] if matrix else start, dtype=torch.float64), torch.ones(2, 2)
    optimizer = script.Lamb([w, idle], 0.1, 0.01)
    for grad in grads:
        w.grad = torch.tensor(grad, dtype=torch.float64).view_as(w)
        optimizer.step()
    assert w.flatten().tolist() == pytest.approx(expected, abs=1e-6) and (idle == 1).all()


def test_the_schedule_gives_upstream_s_values_and_stops_at_zero():
    expected = {1: 8e-7, 250: 2e-4, 500: 4e-4, 501: 3.9996e-4, 5500: 2e-4, 10000: 2e-5, 10500: 0, 20000: 0}
    assert {n: script.learning_rate(4e-4, n, 500, 10000) for n in expected} == pytest.approx(expected)
    assert script.learning_rate(4e-4, 1, 0, 10) == pytest.approx(3.6e-4)


def test_buckets():
    buckets = script.distance_buckets(900)
    assert [buckets[450, 450 + e] for e in (0, -1, -20, -400, 1, 12, 50, 400)] == [0, 1, 10, 15, 17, 25, 29, 31]
    assert buckets[:130, :130].tolist() == [[plain.bucket(i, j) for j in range(130)] for i in range(130)]


@pytest.mark.parametrize("one_group", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--use-afsets yes --use-affix-bow T --use-tupe-rel 1 -p 2",
        "--use-morpho-encoder false --use-pos-aware-rel no --predict-affixes 0",
        "-p 0 -s 0 --use-affix-bow y",
        "--no-bias --no-tabular-emb --copy-prior",
        "--copy-prior",
    ],
)
def test_losses_and_gradients_equal_the_plain_spec(corpus_for, flags, one_group):
    cfg, corpus = corpus_for(flags)
    model = kit.shake(script.TabuLM(cfg, corpus.vocab.sizes), 0.3)
    sequences = corpus.masked(corpus.train, [1], cfg)
    device = kit.device()
    device.type = "as a GPU would" if one_group else "cpu"
    ours, _ = model.losses(script.Batch(sequences, device))
    theirs = plain.plain_losses(model, sequences)
    torch.testing.assert_close(ours, theirs)
    assert (ours > 0).tolist() == [True, cfg.use_afsets, cfg.predict_affixes, True, True]
    grads = (torch.autograd.grad(x.sum(), list(model.parameters()), materialize_grads=True) for x in (ours, theirs))
    torch.testing.assert_close(*grads, atol=5e-5, rtol=1e-3)


def test_the_steps_are_those_of_the_plain_loop_with_accumulation_across_loops(small, corpus_for):
    flags = "--num-iters 4 --batch-size 2 --accumulation-steps 2 --warmup-iter 2 --peak-lr 1e-2 --use-afsets 1"
    kit.run("tabulm", small, flags)
    cfg, corpus = corpus_for(flags)
    torch.manual_seed(42)
    model, state, seen = script.TabuLM(cfg, corpus.vocab.sizes), {}, 0
    for loop in range(3):
        spans = np.random.default_rng([42, loop]).permutation(corpus.train)
        for first in range(0, len(spans), 2):
            if seen < 8:
                (
                    plain.plain_losses(model, corpus.masked(spans[first : first + 2], [42, loop], cfg)).sum() / 2
                ).backward()
                if (seen := seen + 1) % 2 == 0:
                    plain.plain_lamb(model, state, [5e-3, 1e-2, 7.5e-3, 5e-3][seen // 2 - 1], 0.01)
                    model.zero_grad()
    saved = kit.common.load(kit.Path("runs/tabulm/tabulm_model_pos@1_stem@1_afsets@True@10000.pt"))
    torch.testing.assert_close(saved["model_state_dict"], model.state_dict(), atol=2e-4, rtol=0)
    assert saved["iter"] == 8 and {"loop", "num_loops", "optimizer_state_dict", "lr_scheduler_state_dict"} < set(saved)


@pytest.mark.parametrize(
    ("flag", "tag", "untouched"),
    [("--no-bias", "_noBias", {"tab_bias"}), ("--no-tabular-emb", "_noTabEmb", {"rows", "columns", "types"}),
     ("--no-ctp", "_noCTP", {"type_head"}), ("--no-mcr", "_noMCR", set())],
)  # fmt: skip
def test_an_ablation_stops_only_its_own_part_from_learning(small, flag, tag, untouched):
    def idle(out, *flags):
        for steps in (0, 1):
            kit.run(
                "tabulm",
                small,
                "--accumulation-steps 1 --warmup-iter 0 --resume --out",
                out,
                "--num-iters",
                steps,
                *flags,
            )
        first, last = (kit.weights("tabulm", f"{out}/step_000000{step}") for step in (0, 1))
        moved = {name.split(".")[0] for name in first if not torch.equal(first[name], last[name])}
        return first, {name.split(".")[0] for name in first} - moved

    (first, usually) = idle("full", "--warmup-iter 1")
    (ablated_first, ablated) = idle("ablated", "--warmup-iter 1", flag)
    kit.assert_identical(first, ablated_first)
    assert ablated == usually | untouched and not usually & untouched
    assert list(kit.Path("ablated").glob(f"tabulm_model*{tag}.pt"))


def test_a_table_of_one_cell_gives_finite_weights(small):
    kit.common.write(kit.Path("one/a.csv"), b"a\n1")
    kit.run("tabulm", small, "--csv-dir one --num-iters 6 --batch-size 1 --accumulation-steps 1")
    assert None not in kit.logged("runs/tabulm", "loss") and 0 in kit.logged("runs/tabulm", "stem")
    assert all(tensor.isfinite().all() for tensor in kit.weights("tabulm", "runs/tabulm").values())
