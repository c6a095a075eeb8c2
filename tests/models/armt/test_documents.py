"""A document goes in, and a document comes out. The model is replaced by one that writes its input in capitals."""

import re
import time
from pathlib import Path

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

import common
import train_armt as script

# What is between ‹ and › is prose. Everything else must come out as it went in.
MARKDOWN = """---
title: a recipe
---
# ‹Making tea› #

‹A second heading›
----------------

> ‹Boil the water.›\x20\x20
> 1. ‹Wait.›

    ‹An indented line, at $5.›
\t‹One with a tab.›

    kettle = boil(water)

- [x] ‹Buy› **‹green›** ‹or› _‹black›_ ‹tea, and not› ~~‹coffee›~~
  * ‹Run› `brew --strong` ‹or see› https://example.org/tea_(drink)/how?a=b ‹for more.›
10) ‹Read› [‹the guide›](docs/a_(b).md "a title"), [‹this›][ref] ‹and [sic] that.›[^1] ‹A› [‹link that›
‹is wrapped›](https://example.org).

‹Get› [tea-timer] ‹and run› `brew
--strong now` ‹twice.›

[![‹a cup›](cup.png)](https://example.org) <b class="x">‹Hot›</b> {user_name}

| ‹leaf› | ‹minutes› |
|:---|---:|
| ‹snake_case is 2 * 3› | 3.5 |

````text
```
not prose
```
````

~~~
nor this
~~~

<!-- a comment
of two lines -->
* * *
2024-05-03, 12:30 (+49) 100%
tea@example.org
[ref]: https://example.org/ref "a title"
[^1]: ‹A footnote.›
"""
SRT = """1
00:00:01,000 --> 00:00:02,500 X1:40 X2:600
- ‹Who is there?›
-‹Only me.›

2
00:00:03,000 --> 00:00:04,000
{\\an8}<i>‹Come in.›</i> <font color="#ff0000">‹Now!›</font>
♪ ♪
"""
VTT = """WEBVTT
Kind: captions

NOTE made up,
and on two lines

STYLE
::cue { color: red }

first-cue
00:01.000 --> 00:02.500 align:start
<v Ann>‹Who is there?›
‹NOTE this well.›

00:03.000 --> 00:04.000
\x20
‹Come› <00:03.500><c.loud>‹in.›</c>
"""
TEXT = """---
‹A title›
~~~
\t‹More text, at $5 --or so›
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return kit.tiny("armt", tmp_path_factory.mktemp("armt") / "run", "--stop-at 1")


@pytest.fixture
def capitals(monkeypatch):
    monkeypatch.setattr(script.SourceSide, "encode", lambda _, texts, join_cjk: list(texts))
    monkeypatch.setattr(script.SourceSide, "unknown", lambda *_: "")
    monkeypatch.setattr(script, "search_all", lambda _, srcs, *more: [[src, script.EOS] for src in srcs])
    monkeypatch.setattr(script.TargetSide, "decode", lambda _, found: found[0].upper().replace("猫", "CAT"))


@pytest.mark.parametrize(("name", "text"), [("a.md", MARKDOWN), ("a.srt", SRT), ("a.vtt", VTT), ("a.txt", TEXT)])
def test_only_the_prose_changes(run, capitals, capsys, monkeypatch, name, text):
    Path(name).write_text(re.sub("[‹›]", "", text), newline="\r\n")
    monkeypatch.setattr(script, "chunks_of", lambda lines: ([line] for line in lines))  # a block outlasts its chunk
    capsys.readouterr()
    kit.run("armt", "--out", run, "--translate", name)
    assert capsys.readouterr().out == re.sub("‹(.*?)›", lambda prose: prose[1].upper(), text)


def test_markup_in_japanese_gets_the_spaces_that_english_needs(run, capitals):
    lines = ["猫**猫**猫[猫](a.md)猫`x`猫", "猫https://example.org/a。猫", "<i>猫</i>"]
    wanted = ["CAT **CAT** CAT [CAT](a.md) CAT `x` CAT", "CAT https://example.org/a 。CAT", "<i>CAT</i>"]
    assert script.split_markup("詳しくはhttps://example.org/を見て")[2:4] == ["https://example.org/", " を見て"]
    assert script.load(run).translate(lines) == wanted


def test_what_the_encoder_cannot_read_is_copied_and_counted(run, capsys, monkeypatch):
    monkeypatch.setattr(script.TargetSide, "decode", lambda *_: "invented")
    lines = ["  Привет, мир.", "1987", "", "十二ж", "ሰላም 一"]
    Path("a.txt").write_text("\n".join(lines))
    capsys.readouterr()
    kit.run("armt", "--out", run, "--translate a.txt")
    out, err = capsys.readouterr()
    assert out.splitlines() == [*lines[:3], "invented", lines[4]]
    assert "2 sentence(s) are mostly in letters that the encoder lacks" in err and "'р' 2" in err
    kit.run("armt", "--out", run, "--translate a.txt --keep-layout 0")
    assert capsys.readouterr().out.splitlines() == ["invented", "invented", "", "invented", "invented"]


def test_an_empty_translation_never_makes_a_blank_line(run, monkeypatch):
    monkeypatch.setattr(script.TargetSide, "decode", lambda *_: "")
    assert script.load(run).translate(["- 十二"]) == ["- 十二"]


@given(st.text(st.sampled_from("ab1 \t*_`~[]()<>{}|#!-.:/\\^@")))
def test_splitting_off_markup_loses_nothing(line):
    parts = script.split_markup(line)
    assert "".join(parts) == line and len(parts) % 2 == 1


@pytest.mark.slow
@pytest.mark.parametrize("unit", [*" *_`[]<{#a1-", "](", "](()", "``a", "a.", "- ", "www.", "<a", "\t"])
def test_a_very_long_line_is_no_trap_for_the_patterns(unit):
    began = time.process_time()
    for line in (unit * 100_000, f"    a{unit * 100_000}a"):
        script.Blocks(is_markdown=True).holds(line)
        assert "".join(script.split_markup(line)) == line
    assert time.process_time() - began < 20  # a pattern that backtracks takes minutes


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        (None, ["Prof. Ito left at 6 a.m. on bus No. 4. ", "She took fruit, e.g. figs, dates etc. and tea. ", "Why?"]),
        (None, ["मैं आया। ", "वह गया।"]),
        (None, ["我来了。", "他走了！"]),
        (None, ["he came . ", "she left ! !"]),
        ("ja", ["太郎（元年（1年）？ - 没年不詳）は人。", "次。"]),
        (None, ["2. Stir well. ", "Serve."]),
        ("de", ["Am 9. Juni kam sie zum 2. Mal, bzw. zum letzten. ", "Das war 1987. ", "Gut."]),
        ("German", ["Im 19. Jahrhundert war es ca. Mittag. ", "Gut."]),
        ("cs-CZ", ["Přijel 5. ledna. ", "Odjel."]),
    ],
)
def test_where_sentences_end(language, sentences):
    assert script.split_sentences("".join(sentences), language) == [sentence.strip() for sentence in sentences]


def test_the_language_comes_from_the_flag_or_the_model_or_the_file(run, capitals, monkeypatch):
    asked = []
    monkeypatch.setattr(script, "split_sentences", lambda text, language: asked.append(language) or [text])
    Path("a.de").write_text("Am 9. Juni.")
    kit.run("armt", "--out", run, "--translate a.de")
    kit.run("armt", "--out", run, "--translate a.de --language cs")
    kit.run("armt", "--out", run, "--export polish")
    common.write(vocab := Path("polish/vocab.json"), common.load(vocab) | {"language": "pl"})
    kit.run("armt", "--out polish --translate a.de")
    assert asked == ["de", "cs", "pl"]


@given(st.text(st.sampled_from("aB1 .!?。「」()\"'\t\r…猫é")) | st.text(), st.sampled_from([None, "de", "ja"]))
def test_splitting_into_sentences_loses_no_character(text, language):
    assert "".join("".join(script.split_sentences(text, language)).split()) == "".join(text.split())
