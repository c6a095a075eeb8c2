"""A user's smoke test: a tiny model in its own process, in the default precision and in bf16. A hang fails it."""

import kit
import pytest
import victim

NARROW = {"chargclm": "--global-taps 16"}  # with 16 channels, the shape on which oneDNN's bf16 convolution hangs


@pytest.mark.parametrize("precision", [pytest.param("auto", marks=pytest.mark.slow), "bf16"])
@kit.drill
def test_a_tiny_model_trains_and_is_used(name, precision):
    kit.write_inputs()
    for flags in (f"{kit.TINY[name]} {NARROW.get(name, '')}", kit.USES[name][0]):
        assert victim.run(kit.source(name), flags, "--out run --precision", precision).strip()
    assert kit.logged("run", "loss")[-1] > 0
