"""Translating: the fast paths, long lines, pipes and scores."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import kit
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import train_armt as script


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return kit.tiny("armt", tmp_path_factory.mktemp("armt") / "run")


@pytest.mark.parametrize(
    ("precision", "int8", "limit"), [("fp32", False, 1e-4), ("bf16", False, 0.1), ("fp32", True, 0.1)]
)
def test_repacked_and_8_bit_weights_give_the_plain_logits(run, precision, int8, limit, monkeypatch):
    if precision == "fp32" and torch.backends.mkl.is_available():  # oneDNN also runs where it would not be chosen
        monkeypatch.setattr(script, "onednn_computes", lambda _: True)
    with monkeypatch.context() as patch:
        patch.setattr(script, "accelerate_decoding", lambda *_: None)
        trained = script.load(run)
    model = trained.model
    batch = script.collate(
        trained.encode(["十二", "七百五"]), [[1, 270, 271]] * 2, trained.source, trained.target, kit.device()
    )
    plain = model.logits(model.decode(batch.tgt_BT, *model.memories(batch))[0])
    names = list(model.state_dict())
    script.accelerate_decoding(model, int8, device := kit.device(precision))
    with device.autocast():
        fast = model.logits(model.decode(batch.tgt_BT, *model.memories(batch))[0])
    assert (fast - plain).norm() < limit * plain.norm() and list(model.state_dict()) == names


@pytest.fixture(params=["this CPU", "no VNNI"])
def int8_kernel(request, monkeypatch):
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("needs an x86 CPU")
    if request.param == "no VNNI":
        monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)


@torch.no_grad()
def test_8_bit_products_do_not_overflow_and_each_row_has_its_own_scale(int8_kernel):
    layer = torch.nn.Linear(64, 4)
    layer.weight.fill_(1)
    x = torch.ones(4, 64) * torch.tensor([[1e4], [-1], [1e-4], [0]])
    torch.testing.assert_close(script.Int8Linear(layer)(x), layer(x))
    layer = torch.nn.Linear(255, 255, bias=False)
    layer.weight.copy_(torch.eye(255))
    levels = torch.arange(-127.0, 128)[None]
    torch.testing.assert_close(script.Int8Linear(layer)(levels), levels)


def outputs_alone_and_together(run, int8):
    """A property of an untrained model, whose near ties make it far touchier than a trained one."""
    flags = f"--translate - --device cpu --precision fp32 --int8={int8}".split()
    trained = script.TrainedModel(script.parse_args(flags), run)
    lines = st.text("一二三四五六七八九十百0123 。*", max_size=40).map(lambda text: f"十{text}")
    seen = set()

    @settings(max_examples=8)
    @given(st.lists(lines, min_size=4, max_size=8), st.sampled_from([1, 3]))
    def check(batch, beam):
        together = trained.translate(batch, beam)
        assert together == [trained.translate([line], beam)[0] for line in batch]
        seen.update(together)

    check()
    return seen


@pytest.fixture(scope="module")
def touchy(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("armt") / "export"
    kit.run("armt", "--out", run, "--export", folder)
    saved = common.load(folder / "best.pt")
    generator = torch.Generator().manual_seed(0)
    for weight in saved["model"].values():
        weight += 0.3 * torch.randn(weight.shape, generator=generator)
    common.write(folder / "best.pt", saved)
    return folder


def test_a_line_is_the_same_alone_and_in_any_batch_in_float32(touchy):
    assert len(outputs_alone_and_together(touchy, int8=False)) > 15


def test_a_line_is_the_same_alone_and_in_any_batch_in_int8(touchy, int8_kernel):
    assert len(outputs_alone_and_together(touchy, int8=True)) > 15


def test_an_8_bit_export_is_small_and_translates_as_int8_does(run):
    kit.run("armt", "--out", run, "--export small --int8")
    weights = common.load(Path("small/best.pt"))["model"]
    assert weights["emb.weight"].dtype == weights["encoder.embeddings.tok_embeddings.weight"].dtype == torch.int8
    small, original = script.load("small"), script.load(run)
    assert small.cfg.int8 and not original.cfg.int8
    torch.testing.assert_close(small.model.state_dict(), original.model.state_dict(), atol=0.01, rtol=0)
    assert len(small.translate(["十二", "", "7"])) == 3


def test_a_long_line_is_translated_sentence_by_sentence_and_nothing_is_cut(run):
    trained = script.load(run)
    sentences = ["十二。", "七百五十。", "九十九。"]
    assert trained.translate(["".join(sentences)]) == [" ".join(filter(None, trained.translate(sentences)))]
    assert trained.split("Dr. A. Lee came. He left! ") == ["Dr. A. Lee came.", "He left!"]
    parts = trained.split("七" * 2000)
    assert "".join(parts) == "七" * 2000 and max(map(len, trained.encode(parts))) <= trained.source.limit


def test_two_short_sentences_are_both_translated(run, monkeypatch):
    trained = script.load(run)
    monkeypatch.setattr(script, "search_all", lambda model, srcs, *_: [[len(src)] for src in srcs])
    monkeypatch.setattr(trained.target, "decode", str)
    assert trained.translate(["一。十二。", "", "七"]) == ["[4] [5]", "", "[3]"]


def test_scoring_pairs_that_were_trained_on_draws_a_warning(run, capsys):
    Path("seen.tsv").write_text("十二\ttwelve\n十七\tseventeen\n")  # the demo holds 17 out
    kit.run("armt", "--score seen.tsv --out", run)
    assert "1 training pair(s) of kanji" in capsys.readouterr().err
    Path("ja").write_text("十二\n")
    kit.run("armt", "--translate ja --reference ja --out", run)
    assert "1 training pair(s) of kanji" in capsys.readouterr().err
    Path("unseen.tsv").write_text("十七\tseventeen\n")
    kit.run("armt", "--score unseen.tsv --out", run)
    assert "training pair" not in capsys.readouterr().err


def test_int8_runs_in_float32_on_a_cpu_with_no_kernel_for_it(run, monkeypatch):
    monkeypatch.setattr(torch.backends, "quantized", SimpleNamespace(supported_engines=["qnnpack", "none"]))
    trained = script.load(run, int8=True)
    assert len(trained.translate(["十二"])) == 1 and type(trained.model.layers[0].qkv) is torch.nn.Linear


def test_loads_in_threads_change_nothing_global_and_need_no_folder(run, monkeypatch):
    import transformers

    def process_state():
        return dict(vars(torch.nn.init)), torch.get_rng_state().tolist(), transformers.logging.get_verbosity()

    expected = script.load(run).translate(["十二"])
    shutil.copytree(run, "copy", symlinks=True)
    transformers.logging.set_verbosity_warning()
    before = process_state()
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(script.load, ["copy"] * 4))
    assert process_state() == before
    shutil.rmtree("copy")
    monkeypatch.chdir("..")
    assert [trained.translate(["十二"]) for trained in models] == [expected] * 4


@pytest.mark.parametrize("kind", ["bert", "modernbert", "xlm-roberta", "distilbert", "deberta-v2", "roformer", "mpnet"])
def test_an_empty_encoder_with_its_weights_is_the_plain_one(kind):
    import transformers

    sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **sizes)
    plain, empty = transformers.AutoModel.from_config(config), script.empty_encoder(config)
    empty.load_state_dict(plain.state_dict(), assign=True)
    kit.assert_identical(*(model.eval()(torch.tensor([[3, 5, 4]]))[0] for model in (plain, empty)))


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_tiny_model_trains_and_translates_in_other_precisions(precision, capsys):
    kit.tiny("armt", "out", "--steps 2 --stage-a 1 --precision", precision)
    assert None not in kit.logged("out", "loss") and len(capsys.readouterr().out.splitlines()) == 8


@pytest.mark.slow
def test_each_line_of_a_pipe_is_answered_as_it_arrives(run):
    command = kit.command("armt", "--translate - --out", run)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for line, expected in zip(["十二", "7"], script.load(run).translate(["十二", "7"]), strict=True):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == expected + "\n"
    assert process.returncode == 0


@pytest.mark.parametrize(
    "text", ["我们今天去北京看朋友。", "今日はいい天気ですね。", "วันนี้อากาศดีมาก", "It is a fine day today."]
)
def test_an_output_equal_to_its_reference_scores_100(text):
    for metric in script.make_metrics(common.Config(bleu_tokenizer="auto"), [text]):
        assert metric.corpus_score([text], [[text]]).score == pytest.approx(100)


def test_pairs_in_the_wrong_direction_are_not_scored_and_a_table_is_not_translated(run, capsys):
    pairs = [script.spell(n) for n in range(100, 140)]
    Path("pairs.tsv").write_text("".join(f"{english}\t{japanese}\n" for japanese, english in pairs))
    assert "may be reversed" in kit.refused(capsys, "armt", "--score pairs.tsv --out", run)
    kit.run("armt", "--score pairs.tsv --columns 2,1 --out", run)
    for name, lines in zip(["a.ja", "a.en"], zip(*pairs, strict=True), strict=True):
        Path(name).write_text("\n".join(lines))
    assert "swap the two files" in kit.refused(capsys, "armt", "--score a.en,a.ja --columns 2,1 --out", run)
    assert "--keep-layout 0" in kit.refused(capsys, "armt", "--translate pairs.tsv --out", run)
    kit.run("armt", "--translate pairs.tsv --keep-layout 0 --out", run)
    assert len(capsys.readouterr().out.splitlines()) == 40
