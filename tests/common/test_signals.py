import signal
from pathlib import Path

import pytest
import safetensors.torch

import common


def test_a_signal_while_weights_load_is_not_called_damage(monkeypatch, capsys):
    def load_file(path):  # as the library does with an exception from a handler
        try:
            signal.raise_signal(signal.SIGTERM)
        except SystemExit:
            raise ValueError from None

    monkeypatch.setattr(safetensors.torch, "load_file", load_file)
    with pytest.raises(SystemExit) as stopped, common.user_errors(""):
        common.load(Path("model.safetensors"))
    assert stopped.value.code == 128 + signal.SIGTERM
    assert "damaged" not in capsys.readouterr().err
