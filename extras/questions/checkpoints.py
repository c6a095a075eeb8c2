"""A tuned model's file: TabuLM's checkpoint, with the head's weights, settings and vocabulary (`qa_words`) added."""

from pathlib import Path

import common
from common import Config, Device, Json

from .cells.head import CellHead
from .head import Head, Setup
from .paper.head import PaperHead
from .protocols import OpenEncoder, Tables
from .query.head import QueryHead

TUNED = "tabulm_qa.pt"
HEADS: dict[str, type[Head]] = {"paper": PaperHead, "cells": CellHead, "query": QueryHead}
HEAD_SETTINGS = ("qa_head", "qa_match", "qa_rank", "qa_layers", "qa_width", "qa_depth")  # that the file keeps


def head_name(saved: Json) -> str | None:
    """None for a pre-trained model. The first tuned ones do not name their head, as there was only the paper's."""
    settings = saved["settings"]
    return settings.get("qa_head", "paper") if "qa_match" in settings else None


def open_setup(
    cfg: Config, file: Path, saved: Json, reader: Tables, open_encoder: OpenEncoder, device: Device
) -> Setup:
    """Give `cfg` the settings of the model in the file. Open its TabuLM, if it has one, without any head's weights."""
    common.use_settings(cfg, file, {})
    common.inherit(cfg, saved["settings"], file)
    encoder = None
    if "vocabulary" in saved:
        prefixes = tuple(head.prefix for head in HEADS.values() if head.prefix)
        weights = {name: x for name, x in saved["model_state_dict"].items() if not name.startswith(prefixes)}
        encoder = open_encoder(cfg, saved | {"model_state_dict": weights}, device)
    return Setup(cfg, reader, encoder, device)


def head_weights(saved: Json, prefix: str) -> Json:
    return {name: x for name, x in saved["model_state_dict"].items() if name.startswith(prefix)}


def load_head(setup: Setup, saved: Json) -> Head:
    head = HEADS[setup.cfg.qa_head](setup, saved.get("qa_words"))
    if head.prefix:  # or else its weights are TabuLM's, which the encoder has loaded
        weights = head_weights(saved, head.prefix)
        head.network.load_state_dict({name.removeprefix(head.prefix): x for name, x in weights.items()})
    return head


def for_export(saved: Json) -> Json:
    """Only what answering uses. TabuLM's vocabulary spells the tables' words, so it stays only if it is read."""
    head = HEADS[str(head_name(saved))]
    kept = dict(settings=saved["settings"], qa_words=saved.get("qa_words", []))
    if head.reads_tabulm:
        return kept | dict(model_state_dict=saved["model_state_dict"], vocabulary=saved["vocabulary"])
    return kept | dict(model_state_dict=head_weights(saved, head.prefix))
