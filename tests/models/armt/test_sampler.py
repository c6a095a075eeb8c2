import ast
import json
from collections import Counter
from types import SimpleNamespace

import kit
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import train_armt as script

cases = given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.05, 9)), min_size=1, max_size=3),
    st.integers(0, 2**32 - 1),
    st.integers(1, 200),
    st.integers(1, 70),
)


def samplers(mix, seed, budget, pool, kind=script.Sampler):
    rng, sources = np.random.default_rng(seed), []
    for k, (n, _) in enumerate(mix):
        S, T = rng.integers(2, 9, n), rng.integers(2, 30, n)
        sources.append(SimpleNamespace(name=k, n=n, src_len=S, tgt_len=T, slen=S, tlen=T, get=lambda i, k=k: [k, i]))
    return kind(sources, [weight for _, weight in mix], seed, budget, pool)


@kit.needs_shared("loops/armt.txt")
@cases
def test_it_deals_the_reference_s_very_batches(mix, seed, budget, pool):
    tree = ast.parse((kit.SHARED / "loops" / "armt.txt").read_text())
    scope = {"np": np, "json": json, "Counter": Counter, "Source": object}
    exec(ast.unparse(next(node for node in tree.body if getattr(node, "name", "") == "Sampler")), scope)
    ours, theirs = samplers(mix, seed, budget, pool), samplers(mix, seed, budget, pool, scope["Sampler"])
    for _ in range(60):
        assert next(ours)[:, :2].tolist() == theirs.next()[0]
        state, expected = ours.state_dict(), theirs.checkpoint()
        del expected["pool_state"]["consumed"]
        assert (state, ours.epoch) == ({**expected}, theirs.state["epoch"])
        theirs._pool_state["consumed"] = 0


@cases
def test_it_resumes_after_any_batch_and_keeps_its_budget(mix, seed, budget, pool):
    unbroken, state = samplers(mix, seed, budget, pool), None
    for _ in range(25):
        fresh = samplers(mix, seed, budget, pool)
        fresh.load_state_dict(state or fresh.state_dict())
        rows = next(unbroken)
        assert next(fresh).tolist() == rows.tolist()
        assert len(rows) == 1 or len(rows) * (rows[:, 2].max() + rows[:, 3].max()) <= budget
        state = json.loads(json.dumps(fresh.state_dict()))


def test_the_preset_s_batches_hold_no_copies_of_a_pair(monkeypatch):
    batches, fetch = [], script.fetch_batch
    monkeypatch.setattr(script, "fetch_batch", lambda rows, *more: batches.append(rows) or fetch(rows, *more))
    kit.tiny("armt", "out", "--mix kanji --max-tokens 300 --pool", script.PRESETS["laptop"]["pool"])
    pairs = np.concatenate(batches)[:, 1]
    assert len(set(pairs)) == len(pairs) > 50
