import shutil
from pathlib import Path

import pytest

import train_voxcpm as script


@pytest.fixture(scope="session")
def _demo(tmp_path_factory):
    script.make_demo(folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.fixture
def base(_demo, _clean_start):
    """The demo's tiny checkpoint, with its clips in the same folder."""
    shutil.copytree(_demo, "base")
    return Path("base")


@pytest.fixture
def deaf(monkeypatch):
    """In Whisper's place, a recogniser that always hears "do re". Returns the lengths of the sounds that it got."""
    lengths = []

    class FakeRecogniser(script.Recogniser):
        def __init__(self, *_):
            pass

        def transcribe(self, sounds):
            return (lengths.append(len(wav_L)) or "do re" for wav_L in sounds)

        def words(self, text, english):
            return text.split()

    monkeypatch.setattr(script, "Recogniser", FakeRecogniser)
    return lengths
