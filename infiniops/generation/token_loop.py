"""Our token loop. `model.generate` prepares the settings, logits processors and stopping criteria, and calls it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList, StopStringCriteria

from .arguments import new_tokens, prompts_and_mask, setting
from .chunks import left_aligned
from .decoder import Decoder
from .eligibility import check_call, check_prepared, check_prompts
from .sampling import Sampler, nan_logits

_RUNS_AHEAD = {"cuda"}
"""On these devices the host enqueues the next forward pass before it waits for a token. A stop wastes that one pass."""
_BY_TOKENS_ALONE = (MaxLengthCriteria, EosTokenCriteria, StopStringCriteria)
"""These criteria read the host's copy of the text, and so do not wait for the enqueued pass."""


def through_our_loop(model: Any, inputs: dict[str, Any], generator: torch.Generator | None) -> Tensor:
    """Generate, or raise `Unsupported` before the streamer or a processor has seen anything."""
    check_call(model, settings := dict(inputs))
    input_ids, streamer = settings.pop("input_ids"), settings.pop("streamer", None)
    prompts, valid = prompts_and_mask(model, input_ids, settings)
    texts = left_aligned(prompts, valid)
    longest_prompt, new = texts.shape[1], new_tokens(model, settings, prompts.shape[1])
    check_prompts(model, valid, longest_prompt, new)
    with Decoder.borrowed(model, len(prompts), longest_prompt, longest_prompt + new) as decoder:
        # The device works on the prompt while `model.generate` prepares, which takes it milliseconds.
        loop = _TokenLoop(decoder, prompts, decoder.prefill(texts), new, streamer, generator)
        output: Tensor = model.generate(input_ids, custom_generate=loop, **settings | _stop_strings(model, settings))
    if streamer is not None:
        streamer.end()
    return output


def _stop_strings(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Turn stop strings into a criterion, because `model.generate` drops the tokenizer when it is given a loop."""
    strings, tokenizer = setting(model, settings, "stop_strings"), settings.get("tokenizer")
    if strings is None or tokenizer is None:
        return {}
    criteria = StoppingCriteriaList(settings.get("stopping_criteria") or ())
    if StopStringCriteria not in map(type, criteria):
        criteria.append(StopStringCriteria(tokenizer, strings))
    return {"stop_strings": None, "stopping_criteria": criteria}


@dataclass
class _TokenLoop:
    """A `custom_generate` function, for a decoder that has been given the `prompts` and has returned `logits`."""

    decoder: Decoder
    prompts: Tensor
    logits: Tensor
    max_new_tokens: int
    streamer: Any
    generator: torch.Generator | None

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: Any,
        generation_config: Any,
        **model_inputs: Any,
    ) -> Tensor:
        check_prepared(generation_config, stopping_criteria, self.prompts.shape[1] + self.max_new_tokens)
        decoder, logits, do_sample = self.decoder, self.logits, bool(generation_config.do_sample)
        sampler = Sampler(logits_processor, do_sample, self.generator) if logits_processor or do_sample else None
        text = _Text(
            input_ids, self.prompts, stopping_criteria, generation_config, bool(sampler and sampler.reads_text)
        )
        self._stream(self.prompts)
        outcomes = []
        for count in range(1, self.max_new_tokens + 1):
            if sampler:
                decoder.choose(*sampler(text.on_device, logits))
            outcome = _HostCopy(decoder.outcome())
            # A user waits for the first token, so no recording may come before it.
            may_go_on = count < self.max_new_tokens and (count > 1 or decoder.has_graph)
            if ahead := may_go_on and model.device.type in _RUNS_AHEAD:
                logits = decoder.decode()
            tokens, failed = outcome.wait()
            outcomes.append(tokens.clone())  # A sequence that has stopped is still fed these, and not its padding.
            if failed[text.running].any():
                raise nan_logits(model.dtype)
            self._stream(text.append(tokens, decoder))
            if not text.running.any():
                break
            if not ahead:
                logits = decoder.decode()
        decoder.finish(torch.stack(outcomes, dim=1))
        return text.on_host.to(model.device)

    def _stream(self, tokens: Tensor) -> None:
        if self.streamer is not None:
            self.streamer.put(tokens.clone())


class _Text:
    """The sequences so far, [B, T], and which of them are still running."""

    def __init__(
        self, on_device: Tensor, on_host: Tensor, criteria: list[Any], config: Any, read_on_device: bool
    ) -> None:
        self.on_device, self.on_host = on_device, on_host
        self.running = on_host.new_ones(len(on_host), dtype=torch.bool)
        self._host_criteria = StoppingCriteriaList(each for each in criteria if type(each) in _BY_TOKENS_ALONE)
        self._host_criteria(
            on_host, None
        )  # They move their tensors to the host now, while no decoding step is enqueued.
        self._device_criteria = StoppingCriteriaList(each for each in criteria if type(each) not in _BY_TOKENS_ALONE)
        self._read_on_device = read_on_device or bool(self._device_criteria)
        pads = any(hasattr(each, "eos_token_id") for each in criteria) and config._pad_token_tensor is not None
        self._pad_id = int(config._pad_token_tensor) if pads else None

    def append(self, tokens: Tensor, decoder: Decoder) -> Tensor:
        """Append `tokens`, [B], and return them. Sequences that have stopped get padding instead."""
        if self._pad_id is not None:
            tokens.masked_fill_(~self.running, self._pad_id)
        self.on_host = torch.cat([self.on_host, tokens[:, None]], dim=1)
        self.running &= ~self._host_criteria(self.on_host, None)
        if self._read_on_device:
            new = tokens.to(self.on_device.device, non_blocking=True)
            self.on_device = torch.cat([self.on_device, new[:, None]], dim=1)
        if self._device_criteria:
            self.running &= ~decoder.broadcast(self._device_criteria(self.on_device, None)).cpu()
        return tokens


class _HostCopy:
    """An asynchronous copy from the device to pinned memory, which an event waits for."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> tuple[Tensor, ...]:
        if self._done is not None:
            self._done.synchronize()
        return self._values.unbind()
