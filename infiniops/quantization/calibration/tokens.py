"""The `calibration` argument: its checks, and the batches of token ids that it stands for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...config import QuantizationConfig
from ...utils.checks import INTEGERS, Checks
from ...utils.messages import brief
from .grids import GRIDS

Text = str | Sequence[Mapping[str, Any]]
"""Plain text, or the messages of a conversation."""
CalibrationLike = str | Sequence[Text] | Tensor

BATCH_TOKENS = 4096
"""The size of a batch, which bounds a block's activations."""
_LONGEST_TEXT = 2048
_MOST_TEXT_TOKENS = 2**18


@dataclass(frozen=True)
class Calibration:
    """A checked request. Making one needs no weights, so that a mistake shows before any slow work."""

    rows: list[Tensor] | None
    """The sequences of token ids, or None if the model is to sample them."""
    tokens: int | None
    seed: int


def check_calibration(
    caller: str,
    calibration: CalibrationLike | None,
    tokens: int | None,
    seed: int,
    config: QuantizationConfig | None,
    model: Any,
    get_tokenizer: Callable[[], Any],
) -> Calibration | None:
    """Check the arguments against a model, which may be on the meta device, and encode any texts."""
    check = Checks(caller)
    if not -(2**63) <= (seed := check.integer("seed", seed)) < 2**64:
        raise ValueError(check.wrong("seed", "an integer of 64 bits", seed))
    if tokens is not None and (tokens := check.integer("calibration_tokens", tokens)) < 1:
        raise ValueError(check.wrong("calibration_tokens", "1 or more", tokens))
    if calibration is None:
        if tokens is not None:
            raise ValueError(f"{caller}: calibration_tokens is given, but no calibration")
        return None
    _check_schemes(caller, config)
    if (takes := getattr(model, "main_input_name", "input_ids")) != "input_ids":
        raise ValueError(f"{caller}: calibration needs a model of text, but {type(model).__name__} takes {takes}")
    if isinstance(calibration, str) and calibration == "self":
        if not is_language_model(model) or model.config.is_encoder_decoder:
            raise ValueError(
                f"{caller}: only a causal language model can sample its own calibration text, and "
                f"{type(model).__name__} is not one; give texts or token ids"
            )
        return Calibration(None, tokens, seed)
    if isinstance(calibration, Tensor):
        rows = _checked_ids(check, calibration, model)
    else:
        texts = _checked_texts(check, calibration)
        rows, tokens = _encode(caller, texts, get_tokenizer(), model), tokens or _MOST_TEXT_TOKENS
    if not rows:
        raise ValueError(f"{caller}: calibration holds no tokens")
    if hasattr(model, "get_input_embeddings"):  # An id past the table would ruin the CUDA context.
        check.within("calibration's token ids", torch.cat(rows), len(model.get_input_embeddings().weight))
    return Calibration(_subset(rows, tokens, seed) if tokens else rows, tokens, seed)


def is_language_model(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate() and model.main_input_name == "input_ids"


def is_conversation(text: object) -> bool:
    return isinstance(text, list | tuple) and all(isinstance(each, Mapping) and "role" in each for each in text)


def fitting_length(model: Any, wanted: int) -> int:
    """Shorten a length to the model's positions. Some tables of positions begin with two unused rows."""
    config = model.config.get_text_config(decoder=True) if hasattr(model, "can_generate") else None
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return min(wanted, positions - 2 * (not is_language_model(model))) if positions > 2 else wanted


def in_batches(rows: Iterable[Tensor], tokens: int = BATCH_TOKENS) -> list[Tensor]:
    """Stack rows of equal length, so that no padding reaches a Hessian."""
    by_length = defaultdict(list)
    for row in rows:
        by_length[len(row)].append(row)
    return [part for length, same in by_length.items() for part in torch.stack(same).split(max(1, tokens // length))]


def run_model(model: Any, ids: Tensor) -> Any:
    """Run a forward pass with no cache."""
    ids = ids.to(device_of(model))
    if not hasattr(model, "can_generate"):
        return model(ids)
    options = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True, **options)


def device_of(model: Any) -> torch.device:
    """Return where the model takes its token ids."""
    first = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else model
    device: torch.device = [*first.parameters(), *first.buffers()][0].device
    return device


def _check_schemes(caller: str, config: QuantizationConfig | None) -> None:
    schemes = [each.scheme for each in (config, *(config.overrides or {}).values())] if config else []
    if not GRIDS.keys() & schemes:
        given = f"the config has {' and '.join(dict.fromkeys(schemes))}" if config else "there is no config"
        raise ValueError(f"{caller}: calibration is for the 4-bit schemes ({', '.join(GRIDS)}), but {given}")


def _checked_ids(check: Checks, ids: Tensor, model: Any) -> list[Tensor]:
    check.tensor("calibration", ids, INTEGERS, ("B", "T"), ("T",))
    if not ids.numel():
        return []
    length = fitting_length(model, ids.shape[-1] if ids.ndim == 2 else _LONGEST_TEXT)
    return [part for row in torch.atleast_2d(ids.to("cpu", torch.int64)) for part in row.split(length)]


def _checked_texts(check: Checks, texts: object) -> list[Text]:
    expected = '"self", a list of texts or a tensor of token ids'
    if isinstance(texts, str):
        raise ValueError(check.wrong("calibration", expected, brief(texts)))
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping | bytes):
        raise TypeError(check.wrong("calibration", expected, type(texts).__name__))
    for index, text in enumerate(texts := list(texts)):
        if not isinstance(text, str) and not is_conversation(text):
            raise TypeError(check.wrong(f"calibration[{index}]", "a string or a list of messages", brief(text)))
    return [text for text in texts if text]


def _encode(caller: str, texts: list[Text], tokenizer: Any, model: Any) -> list[Tensor]:
    """Cut each text into rows. If it opens with a BOS token, on which some models depend, so does every row."""
    rows, length = [], fitting_length(model, _LONGEST_TEXT)
    for text in texts:
        if not isinstance(text, str):
            text = _render(caller, text, tokenizer)
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        ids = tokenizer(text, add_special_tokens=not has_bos, verbose=False).input_ids
        bos = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
        step = length - len(bos)
        rows += [torch.tensor(bos + ids[start : start + step]) for start in range(len(bos), len(ids), step)]
    return rows


def _render(caller: str, messages: Sequence[Mapping[str, Any]], tokenizer: Any) -> str:
    """A model with no chat template gets the messages as paragraphs."""
    if tokenizer.chat_template:
        try:
            return str(tokenizer.apply_chat_template(list(messages), tokenize=False))
        except Exception as error:  # A template raises what it likes.
            raise ValueError(f"{caller}: the model's chat template refuses {brief(messages)}: {error}") from None
    contents = [message.get("content") or "" for message in messages]
    parts = [part for each in contents for part in (each if isinstance(each, list) else [each])]
    return "\n\n".join(str(part.get("text", "") if isinstance(part, Mapping) else part) for part in parts)


def _subset(rows: list[Tensor], tokens: int, seed: int) -> list[Tensor]:
    """Draw rows at random, if they hold more than so many tokens."""
    if sum(map(len, rows)) <= tokens:
        return rows
    drawn = []
    for index in torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed), device="cpu").tolist():
        drawn.append(rows[index][:tokens])
        if not (tokens := tokens - len(drawn[-1])):
            break
    return drawn
