import kit
import pytest
import torch

import train_armt as script


@pytest.fixture
def parts():
    """The demo's settings, with its tiny encoder and its two sources; and their tokenizers."""
    cfg = script.parse_args(kit.words(kit.TINY["armt"]))
    script.make_demo(cfg)
    source = script.SourceSide(cfg, None)
    torch.manual_seed(0)
    return cfg, source, script.open_target(cfg, source)
