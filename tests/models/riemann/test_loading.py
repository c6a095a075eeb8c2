"""A loaded model holds all that it needs, and loading changes nothing global."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit
import torch

import common
import train_riemann as script


def test_a_loaded_model_needs_neither_its_folder_nor_the_working_directory(monkeypatch, tmp_path):
    kit.tiny("riemann", "run", "--stop-at 3")
    frames = script.demo_clips()[0][0]
    (text := tmp_path / "a.txt").write_text("Some made-up text.\n")
    first, second = script.load("run"), script.load("run")
    expected = first.generate("", frames, max_new=5, seed=0), first.score(text)
    shutil.rmtree("run")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert (second.generate("", frames, max_new=5, seed=0), second.score(text)) == expected
    second.export(Path("export"))
    assert script.load("export").generate("", frames, max_new=5, seed=0) == expected[0]


def test_loads_in_several_threads_leave_the_rng_alone():
    kit.tiny("riemann", "run", "--stop-at 1")
    before = torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        texts = set(threads.map(lambda path: script.load(path).generate("a", max_new=3, seed=0), ["run"] * 8))
    assert len(texts) == 1 and torch.get_rng_state().equal(before)


def test_a_model_scores_its_own_tokens_when_another_rebuilds_the_cache_at_once(monkeypatch):
    Path("a.txt").write_text("The class of the object is the type.\n" * 9)
    models = [script.load(kit.tiny("riemann", f"run{n}", f"--steps 0 --tokenizer bpe:{n}")) for n in (260, 300)]
    for model in models:
        model.cfg.tokenizer = "bpe:300"  # as for two runs of one preset on different texts
    expected = models[0].score("a.txt")
    cached = common.cached

    def overtaken(*args, **options):
        result = cached(*args, **options)
        monkeypatch.setattr(common, "cached", cached)
        assert models[1].score("a.txt")["tokens"] != expected["tokens"]
        return result

    monkeypatch.setattr(common, "cached", overtaken)
    assert models[0].score("a.txt") == expected


def test_a_prompt_that_ends_in_a_space_is_continued_as_without_it():
    Path("a.txt").write_text("red green blue black white " * 200)
    kit.run("riemann", "--demo --multimodal 0 --data a.txt --seq-len 8 --steps 30 --val-frac 0 --max-new 1 --out run")
    model = script.load("run")
    for prompt in ("blue black", "blue black "):
        assert model.generate(prompt, temperature=0, max_new=3) == "blue black white red green"
