import kit
import pytest
import torch
import transformers
from kit import torchrun

pytestmark = pytest.mark.slow


def test_sharding_takes_the_same_updates_and_resumes_at_another_number_of_ranks():
    flags = (
        kit.TINY["riemann"],
        "--multimodal 0 --force-cpu-accel 0 --dropout 0 --tokenizer bpe:301 --grad-checkpointing",
    )
    kit.shell("riemann", *flags, "--fsdp --grad-accum 2 --out run --stop-at 3", launcher=torchrun(3))
    kit.shell("riemann", *flags, "--fsdp --grad-accum 3 --out run --stop-at 6", launcher=torchrun(2))
    kit.run("riemann", *flags, "--grad-accum 6 --out run")
    kit.run("riemann", *flags, "--grad-accum 6 --out plain")
    for key in ("loss", "grad_norm", "val_loss"):
        assert kit.logged("run", key) == pytest.approx(kit.logged("plain", key), rel=1e-4)
    ours, theirs = ({k: v for k, v in kit.weights("riemann", out).items() if v.ndim > 1} for out in ("run", "plain"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained("run/step_0000006").config.vocab_size == 301


def test_what_sharding_excludes_is_said(capsys):
    assert "--fsdp excludes --multimodal" in kit.refused(capsys, "riemann", "--demo --fsdp")
