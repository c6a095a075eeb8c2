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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), TEXT[:-1]])
def test_files_as_people_save_them_give_the_clean_text(encoding, text):
    assert read(text.encode(encoding)) == TEXT


def test_windows_1252_is_read_with_a_note(capsys):
    common.NOTES.clear()
    read(TEXT.encode("cp1252"))
    assert "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "encoding"), [("ok\n今日は晴れです。\n", "shift_jis"), ("ok\nПривет, мир\n", "cp1251")]
)
def test_an_ambiguous_encoding_is_named_and_the_flag_settles_it(text, encoding):
    with pytest.raises(common.UserError, match=r"TXT:2: .*--encoding"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


def test_damaged_utf8_is_not_taken_for_windows_1252():
    with pytest.raises(common.UserError, match=":3:"):
        read(TEXT.encode() + b"\xff\n")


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
