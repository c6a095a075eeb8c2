import shutil
from pathlib import Path

import pytest

import common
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
def base2(base):
    """The same folder, with random weights of release 2."""
    config = common.load(base / "config.json") | {"architecture": "voxcpm2"}
    config["audio_vae_config"]["decoder_dim"] = 64
    common.write(base / "config.json", config)
    for name, kind in (("model", script.VoxCPM), ("audiovae", script.AudioVAE)):
        common.write(base / f"{name}.safetensors", kind(script.read_config(base)).state_dict())
    return base
