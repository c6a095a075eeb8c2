"""Names that train_tabulm.py has released and no longer uses. They are still imported from the script."""

from typing import TYPE_CHECKING

import common

from .released_tabulm_questions import *  # noqa: F403

if TYPE_CHECKING:
    import train_tabulm as script
else:
    script = common._import_own("train_tabulm")

deal = script.micro_batches
dropout = script.fast_dropout
SLAB = 1 << 21  # has no effect


def accelerate(model: script.TabuLM) -> None:
    """Every layer now starts with these."""
    for layer in model.modules():
        if isinstance(layer, script.Layer):
            layer.dropout_fn = script.fast_dropout
            layer.attention_fn = script.unfused_attention
