"""An output is complete or absent, and replaces nothing unasked. A loaded model holds all that it needs."""

import os
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
import victim

import common


@kit.drill
def test_an_export_that_fills_the_disk_is_one_line_and_leaves_nothing(name, whole, capsys):
    shutil.copytree(whole, "run", symlinks=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        error = kit.refused(capsys, name, "--out run --export model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert error.startswith("error: model: cannot be written") and os.listdir() == ["run"]
    kit.run(name, "--out run --export model")


def test_an_export_goes_into_a_folder_that_exists(monkeypatch):
    run = kit.tiny("chargclm", "run", "--stop-at 1").resolve()
    Path("model/lost+found").mkdir(parents=True)
    Path("model").chmod(0o750)
    before = Path("model").stat()
    monkeypatch.chdir("model")
    kit.run("chargclm", "--export . --out", run)
    assert (Path().stat().st_ino, Path().stat().st_mode) == (before.st_ino, before.st_mode)
    assert kit.module("chargclm").load(".").generate("a", max_new=1)
    assert not list(Path().glob(".*"))


@kit.drill
@pytest.mark.parametrize("folder_exists", [False, True])
def test_of_two_exports_at_once_one_is_refused(name, trained, folder_exists, monkeypatch):
    kit.run(name, "--out run --export alone")
    if folder_exists:
        Path("model").mkdir()
    write = common.write
    errors = []

    def write_and_let_the_other_start(path, content):
        write(path, content)
        if "model" in str(path.relative_to(Path.cwd()).parent) and not errors:
            errors.append(victim.refused(kit.source(name), "--out run --export model"))

    monkeypatch.setattr(common, "write", write_and_let_the_other_start)
    kit.run(name, "--out run --export model")
    assert "another process" in errors[0]
    assert sorted(os.listdir("model")) == sorted(os.listdir("alone"))
    assert kit.use_from_python(name, "model") == kit.use_from_python(name, "alone")


@kit.drill
def test_an_export_replaces_only_an_export_and_only_if_asked(name, trained, capsys):
    kit.write("mine/notes.txt", "mine")
    kit.run(name, "--out run --export export")
    before = kit.contents(".")
    for flags in ("export", "mine", "mine --overwrite", "mine/notes.txt", "run --overwrite", "run/latest --overwrite"):
        kit.refused(capsys, name, "--out run --export", flags)
    assert kit.contents(".") == before
    run = kit.contents("run")
    kit.run(name, "--out run --export export --overwrite")
    assert kit.contents("run") == run and kit.contents(".").keys() == before.keys()


@pytest.mark.parametrize(
    ("name", "flags", "file"),
    [
        ("voxcpm", f"--say do {kit.SPEAK} --wav mine.wav", "mine.wav"),
        ("voxcpm", f"--say do {kit.SPEAK} --wav speech.wav", "speech.wav"),
        ("voxcpm", f"--say-file clips/a.txt {kit.SPEAK} --wav mine.flac", "mine.flac"),
        ("voxcpm", f"--say-lines book.txt {kit.SPEAK} --wav mine.wav", "mine-0002.wav"),
        ("tabulm", "--fill gaps.csv --output mine.csv", "mine.csv"),
        ("tabulm", "--score-qa questions.json --csv-dir tables --output mine.jsonl", "mine.jsonl"),
    ],
)
def test_an_output_replaces_a_file_only_with_overwrite_which_leaves_the_run_alone(name, flags, file, trained, capsys):
    Path(file).write_bytes(b"mine")
    before = kit.contents(".")
    error = kit.refused(capsys, name, "--out run", flags)
    assert file in error and "--overwrite" in error and kit.contents(".") == before
    kit.run(name, "--out run --overwrite", flags)
    assert {path for path in before if path.read_bytes() != before[path]} == {Path(file)}


@pytest.mark.parametrize("name", ["voxcpm"])
def test_a_default_name_is_numbered(name, trained, capsys):
    Path("speech.wav").write_bytes(b"mine")
    files = {kit.printed(capsys, name, "--out run", kit.USES[name][0]).strip() for _ in range(2)}
    assert len(files) == 2 and all(Path(file).read_bytes().startswith(b"RIFF") for file in files)
    assert Path("speech.wav").read_bytes() == b"mine"


def test_a_failed_output_leaves_the_earlier_file():
    Path("a.txt").write_text("earlier")
    with (
        pytest.raises(common.UserError, match="a.txt: cannot be written"),
        common.output(Path("a.txt"), overwrite=True) as temp,
    ):
        temp.write_text("half")
        Path("/dev/full").write_text("the rest")
    assert (os.listdir(), Path("a.txt").read_text()) == (["a.txt"], "earlier")


@pytest.mark.parametrize("path", ["folder", "file/a.txt"])
def test_a_place_that_cannot_be_written_is_refused_before_the_work(path):
    Path("folder").mkdir()
    Path("file").touch()
    with pytest.raises(common.UserError, match=path), common.output(Path(path)):
        pytest.fail("the work began")


def test_what_a_file_manager_leaves_does_not_keep_a_checkpoint_but_another_file_does(capsys):
    kit.tiny("chargclm", "out", "--stop-at 1")
    kit.tiny("chargclm", "out", "--stop-at 2")
    for path in ("step_0000001/.DS_Store", "step_0000001/._vocab_map.pt", "step_0000002/notes.txt"):
        Path("out", path).touch()
    kit.tiny("chargclm", "out", "--save-minutes 1e-9")
    assert not Path("out/step_0000001").exists()
    assert capsys.readouterr().err.count("out/step_0000002 is kept, as this kit did not write notes.txt") == 1
    Path("out/step_0000002/notes.txt").rename("out/step_0000002/Thumbs.db")
    assert len(common.saves(kit.tiny("chargclm", "out", "--overwrite --stop-at 1"))) == 1


@kit.every_script
def test_a_loaded_model_needs_neither_its_folder_nor_the_working_one(name, trained, monkeypatch):
    expected = kit.use_from_python(name, trained)
    model = kit.module(name).load("run", device="cpu")
    shutil.rmtree("run")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    kit.write_inputs()
    assert kit.use(name, model) == expected


@kit.drill
def test_loads_in_several_threads_change_nothing_global(name, trained):
    def process():
        return torch.get_rng_state().tolist(), dict(vars(torch.nn.init)), torch.get_default_device()

    before = process()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: kit.network(name, "run").state_dict(), range(6))
    assert process() == before
    for other in others:
        kit.assert_identical(other, first)


@pytest.mark.parametrize(
    ("name", "vocabularies"),
    [("chargclm", ["--charset auto", "--charset auto --data book.txt"]), ("riemann", ["", "--tokenizer bpe:270"])],
)
def test_two_models_that_score_one_file_at_once_each_get_their_own_tokens(name, vocabularies, monkeypatch):
    Path("book.txt").write_text("".join(f"Line {n} of a made-up book.\n" for n in range(30)))
    first, second = (
        kit.module(name).load(kit.tiny(name, f"run{n}", flags, "--stop-at 1")) for n, flags in enumerate(vocabularies)
    )
    expected = first.score("book.txt")
    memmap = np.memmap
    other = threading.Thread(target=second.score, args=["book.txt"])

    def open_after_the_other_model(*args, **options):
        monkeypatch.setattr(np, "memmap", memmap)
        other.start()
        other.join(1)  # it must wait for the lock instead
        return memmap(*args, **options)

    monkeypatch.setattr(np, "memmap", open_after_the_other_model)
    assert first.score("book.txt") == expected
    other.join()
