"""Text that a model writes for its own calibration."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from ...utils.arithmetic import ceil_div
from .progress import Report
from .tokens import device_of, fitting_length

_ROWS, _LENGTH = 64, 128
"""The texts that are sampled together, and the tokens in each. Their product bounds the KV cache."""
_ROWS_PER_DOCUMENT_START = 4


def sample_rows(model: Any, tokens: int, seed: int, report: Report) -> list[Tensor]:
    """Sample at temperature 1, and go on past any end of text."""
    from transformers import GenerationConfig, LogitsProcessorList

    length, generator = max(2, fitting_length(model, min(_LENGTH, tokens))), torch.Generator().manual_seed(seed)
    count, rows = ceil_div(tokens, length), list[Tensor]()
    starts = _first_tokens(model, count, generator).to(device_of(model))
    plain = copy(model)  # The model's own settings would narrow the distribution, stop early or compile it.
    plain.generation_config = GenerationConfig(do_sample=False, max_new_tokens=length - 1, use_cache=True)

    def draw(ids: Tensor, logits: Tensor) -> Tensor:
        report("Sampling text", len(rows) * length + len(ids) * (ids.shape[1] + 1), count * length)
        return torch.zeros_like(logits).scatter_(1, _draw(logits, generator), 1)

    for start in starts.split(_ROWS):
        mask, processors = torch.ones_like(start), LogitsProcessorList([draw])
        rows += plain.generate(input_ids=start, attention_mask=mask, logits_processor=processors).cpu()
    return rows


def _first_tokens(model: Any, count: int, generator: torch.Generator) -> Tensor:
    """Some rows start a document, which follows the BOS token, or else the EOS token.

    The others start from a random token, as if in the middle of one. That gives more varied text, such as code.
    """
    size, text = len(model.get_input_embeddings().weight), model.config.get_text_config(decoder=True)
    named = [getattr(each, name, None) for name in ("bos_token_id", "eos_token_id") for each in (text, model.config)]
    ids = [each for value in named for each in (value if isinstance(value, list) else [value])]
    tokens = torch.randint(size, (count, 1), generator=generator, device="cpu")
    if usable := [each for each in ids if each is not None and 0 <= each < size]:
        tokens[::_ROWS_PER_DOCUMENT_START] = usable[0]
    return tokens


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Invert the cumulative distribution. It is summed in integers, as a GPU's float sums may vary between runs."""
    probabilities = logits.float().softmax(dim=1)
    if probabilities[:, 0].isnan().any():
        raise ValueError("calibration: the model's logits hold NaN; in float16, try bfloat16 or float32")
    totals = probabilities.mul_(2.0**40).long().cumsum_(dim=1)
    uniform = torch.rand(len(logits), 1, generator=generator, dtype=torch.float64, device="cpu").to(logits.device)
    return torch.searchsorted(totals, (uniform * totals[:, -1:]).long(), right=True)
