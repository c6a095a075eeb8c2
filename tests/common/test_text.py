import gzip
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import common

TEXT = "Déjà vu, said the naïve café owner.\n“Why?” — nobody knew.\n"
reuse_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(data, encoding=None):
    Path("a file é.TXT").write_bytes(data)
    return "".join(common.read_text(Path("a file é.TXT"), encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), TEXT[:-1]])
def test_files_as_people_save_them_give_the_clean_text(encoding, text):
    assert read(text.encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ok\n今日は晴れです。\n", "shift_jis"),
        ("今日は晴れです。明日は雨が降るでしょう。\n", "iso2022_jp"),
        ("ok\nПривет, мир\n", "cp1251"),
        ("Mały chłopiec szedł wzdłuż rzeki, a księżyc świecił jasno.\n", "cp1250"),
        ("Günaydın, nasılsınız? Teşekkür ederim.\n", "cp1254"),
        ("Name;Prix\nHélène;3,5\nFrançois;4\n", "cp1252"),
    ],
)
def test_a_code_page_is_read_with_a_note_that_shows_a_line(text, encoding, capsys):
    common.NOTES.clear()
    assert read(text.encode(encoding)) == text
    warning = capsys.readouterr().err
    assert "--encoding" in warning and any(line in warning for line in text.splitlines() if not line.isascii())
    assert read(text.encode(encoding), encoding) == text


@pytest.mark.parametrize("line", ["A café by the river.", "Привет, мир", "今日は晴れです。"])
@pytest.mark.parametrize("before", [1, 50, 90_000])
def test_damaged_utf8_is_refused_by_its_line(line, before):
    with pytest.raises(common.UserError, match=f"TXT:{before + 1}: .*not valid utf-8"):
        read(f"{line}\n".encode() * before + b"It\x92s here.\n" + f"{line}\n".encode() * 9)


def test_a_damaged_parquet_page_names_the_file():
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").table({"text": [f"line {n}" for n in range(500)]}), "a.parquet")
    data = Path("a.parquet").read_bytes()
    Path("a.parquet").write_bytes(data[:4] + b"\xff" * 200 + data[204:])
    with pytest.raises(common.UserError, match="^a.parquet: "):
        list(common.read_records(Path("a.parquet"), None))


@pytest.mark.parametrize("text", ["plain\n", "\x1b[31mred\x1b[0m é\n", "GIF89a is a format.\n"])
def test_utf8_is_read_without_a_word(text, capsys):
    assert (read(text.encode()), capsys.readouterr().err) == (text, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_gzip_is_read_and_a_cut_archive_is_named(encoding):
    data = gzip.compress(TEXT.encode(encoding))
    Path("a.txt.GZ").write_bytes(data)
    assert "".join(common.read_text(Path("a.txt.GZ"))) == TEXT
    Path("a.txt.GZ").write_bytes(data[:-9])
    with pytest.raises(common.UserError, match="a.txt.GZ"):
        list(common.read_text(Path("a.txt.GZ")))


def test_a_crlf_across_two_pieces_is_one_newline():
    start = "a\r\n" + "b" * ((1 << 20) - 4)
    assert read(f"{start}\r\nc\r\n".encode()) == f"{start}\r\nc\r\n".replace("\r\n", "\n")


def test_a_line_past_the_limit_is_refused():
    Path("f").write_text("ok\n" + "x" * 3_000_000)
    with pytest.raises(common.UserError, match="f:2: .*longer"):
        list(common.read_lines(Path("f"), limit=1 << 20))


@reuse_folder
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n\0\ufeff")), min_size=1))
def test_only_a_newline_ends_a_line(lines):
    lines = [line.rstrip("\r") for line in lines]
    Path("f").write_bytes("".join(line + "\n" for line in lines).encode())
    assert list(common.read_lines(Path("f"))) == lines


@reuse_folder
@given(st.binary() | st.text().map(lambda text: b'{"text": "' + text.encode()))
def test_random_bytes_give_records_or_a_clear_error(data):
    Path("f").write_bytes(data)
    try:
        records = list(common.read_jsonl(Path("f"), None, text=str))
    except common.UserError as error:
        assert str(error).startswith("f:")
    else:
        assert all(isinstance(record["text"], str) for _, record in records)
