"""Translating: the fast paths, long lines, pipes and scores."""

import subprocess
from pathlib import Path

import kit
import pytest
import torch

import common
import train_armt as script


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return kit.tiny("armt", tmp_path_factory.mktemp("armt") / "run")


@pytest.mark.parametrize(
    ("precision", "int8", "limit"), [("fp32", False, 1e-4), ("bf16", False, 0.1), ("fp32", True, 0.1)]
)
def test_repacked_and_8_bit_weights_give_the_plain_logits(run, precision, int8, limit):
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
