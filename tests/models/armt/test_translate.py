"""Translating: the fast paths, long lines, pipes and scores."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import kit
import pytest
import torch
from hypothesis import given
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
    trained = script.load(run)
    model = trained.model
    batch = script.collate(
        trained.encode(["十二", "七百五"]), [[1, 270, 271]] * 2, trained.source, trained.target, kit.device()
    )
    plain = model.logits(model.decode(batch.tgt_BT, *model.memories(batch)))
    script.accelerate_decoding(model, int8, device := kit.device(precision))
    with device.autocast():
        fast = model.logits(model.decode(batch.tgt_BT, *model.memories(batch)))
    assert (fast - plain).norm() < limit * plain.norm()


def test_8_bit_products_do_not_overflow_and_the_input_keeps_all_its_bits():
    ones = torch.ones(4, 64)
    torch.testing.assert_close(script.Int8Linear(ones, None)(ones), ones @ ones.T)
    levels = torch.arange(256.0)[None]
    torch.testing.assert_close(script.Int8Linear(torch.eye(256), None)(levels), levels)


def test_an_8_bit_export_is_small_and_translates_as_int8_does(run):
    kit.run("armt", "--out", run, "--export small --int8")
    weights = common.load(Path("small/best.pt"))["model"]
    assert weights["emb.weight"].dtype == weights["encoder.embeddings.tok_embeddings.weight"].dtype == torch.int8
    small, original = script.load("small"), script.load(run)
    assert small.cfg.int8 and not original.cfg.int8
    torch.testing.assert_close(small.model.state_dict(), original.model.state_dict(), atol=0.01, rtol=0)
    assert len(small.translate(["十二", "", "7"])) == 3
    with pytest.raises(common.UserError, match="load it again"):  # its matrices are no longer in the state dict
        small.export(Path("again"))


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


@pytest.mark.parametrize(
    "sentences",
    [
        ["Prof. Ito left at 6 a.m. on bus No. 4. ", "She took fruit, e.g. figs, dates etc. and tea. ", "Why?"],
        ["मैं आया। ", "वह गया।"],
        ["我来了。", "他走了！"],
        ["he came . ", "she left ! !"],
        ["太郎（元年（1年）？ - 没年不詳）は人。", "次。"],
        ["2. Stir well. ", "Serve."],
    ],
)
def test_where_sentences_end(sentences):
    assert script._sentences("".join(sentences)) == [sentence.strip() for sentence in sentences]


@given(st.text(st.sampled_from("aB1 .!?。「」()\"'\t\r…猫é")) | st.text())
def test_splitting_loses_no_character(text):
    assert "".join("".join(script._sentences(text)).split()) == "".join(text.split())


def test_scoring_pairs_that_were_trained_on_draws_a_warning(run, capsys):
    Path("seen.tsv").write_text("十二\ttwelve\n十七\tseventeen\n")  # the demo holds 17 out
    kit.run("armt", "--score seen.tsv --out", run)
    assert "1 of the 2 scored pairs" in capsys.readouterr().err
    Path("ja").write_text("十二\n")
    kit.run("armt", "--translate ja --reference ja --out", run)
    assert "1 of the 1 scored pairs" in capsys.readouterr().err
    Path("unseen.tsv").write_text("十七\tseventeen\n")
    kit.run("armt", "--score unseen.tsv --out", run)
    assert "trained on" not in capsys.readouterr().err


@pytest.mark.parametrize("engines", [["qnnpack", "none"], ["none"]])
def test_int8_where_pytorch_has_selected_no_engine(run, engines, monkeypatch):
    backend = SimpleNamespace(engine="none", supported_engines=engines)
    trained = script.load(run, int8=True)
    monkeypatch.setattr(torch.backends, "quantized", backend)
    assert len(trained.translate(["十二"])) == 1
    assert backend.engine == engines[0]
    assert isinstance(trained.model.layers[0].qkv, script.Int8Linear) == (backend.engine == "qnnpack")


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
    plain, empty = transformers.AutoModel.from_config(config), script._empty_encoder(config, {})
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


def test_pairs_in_the_wrong_direction_get_a_warning(run, capsys):
    pairs = [script.spell(n) for n in range(100, 140)]
    Path("pairs.tsv").write_text("".join(f"{japanese}\t{english}\n" for japanese, english in pairs))
    for columns, is_reversed in (("1,2", False), ("2,1", True)):
        kit.run("armt", "--score pairs.tsv --columns", columns, "--out", run)
        assert ("may be reversed" in capsys.readouterr().err) == is_reversed
    assert "one sentence a line" in kit.refused(capsys, "armt", "--translate pairs.tsv --columns 1,2 --out", run)
