"""The KL divergence of a quantized model's next-token distribution from the float model's."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from .originals import Originals, evaluating, replacing_forwards
from .progress import Report
from .sampling import sample_rows
from .tokens import fitting_length, in_batches, run_model

ROWS, LENGTH = 16, 256
_BATCH_TOKENS = 1024
"""Fewer than in calibration, as each token has two sets of logits."""


def held_out_rows(model: Any, get_tokenizer: Callable[[], Any], seed: int, report: Report) -> tuple[list[Tensor], str]:
    """Return text to measure on, and its description. Without a tokenizer, the model samples it by another seed."""
    with suppress(FileNotFoundError, ValueError):
        if rows := _reference_rows(get_tokenizer(), fitting_length(model, LENGTH)):
            return rows, f"{sum(map(len, rows))} tokens of Python's language reference"
    with evaluating(model):
        rows = sample_rows(model, ROWS * LENGTH, seed ^ 1, report)
    return rows, f"{sum(map(len, rows))} new tokens that the model sampled, as it has no usable tokenizer"


def _reference_rows(tokenizer: Any, length: int) -> list[Tensor]:
    """Encode the start of some pages of Python's language reference, which needs no download."""
    pages = (tokenizer(page, verbose=False).input_ids for page in dict.fromkeys(topics[key] for key in sorted(topics)))
    return [torch.tensor(ids[:length]) for ids in pages if len(ids) >= length][:ROWS]


def kl_divergence(model: Any, originals: Originals, rows: list[Tensor], report: Report) -> float:
    """Return the mean in nats a token. The float model runs with one layer's weights on the device at a time."""
    in_float = {layer: partial(original.forward, layer) for layer, original in originals.items()}
    batches, total = in_batches(rows, _BATCH_TOKENS), 0.0
    with evaluating(model):
        for done, ids in enumerate(batches):
            report("Measuring", done, len(batches))
            with replacing_forwards(in_float):
                expected = run_model(model, ids).logits
            for pair in zip(run_model(model, ids).logits, expected, strict=True):
                got, exact = (each.float().log_softmax(dim=-1) for each in pair)
                total += float(kl_div(got, exact, reduction="none", log_target=True).where(exact > -torch.inf, 0).sum())
    return max(total, 0.0) / sum(map(len, rows))
