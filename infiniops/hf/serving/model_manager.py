"""Hands our model to the server's `ModelManager`. All that differs between versions of `transformers` is here.

In 5.17 the manager holds the model. In 5.27 a `ModelLoader` loads it in a process of its own. In both, `force_model`
loads it at once and refuses requests for any other. The server gets a tokenizer and never a processor, which would
fetch the URLs and open the files that a request names.
"""

import logging
from collections.abc import Callable
from functools import partial
from threading import Event
from typing import Any

import torch
import transformers
from transformers.cli.serving import model_manager as theirs

from ...models.context_length import has_learned_positions, max_positions
from ...quantization.adapters import base_modules
from ..text_model import TextModel


def start_manager(source: TextModel, device: torch.device, generation_state: Any) -> Any:
    """Load the model, and return a manager that serves it alone."""
    load = partial(_load_and_warm_up, source.load, device)
    if hasattr(theirs, "ModelLoader"):
        return theirs.ModelManager(_Loader(source, load), generation_state, force_model=source.name)
    return _InProcessManager(source, load(), generation_state)


def _load_and_warm_up(load: Callable[..., Any], device: torch.device) -> Any:
    """A prefill and a decoding step build the first kernels, and show that the model runs."""
    transformers.logging.disable_progress_bar()
    model, prompt = load(device=device), torch.ones(1, 2, dtype=torch.long, device=device)
    if has_learned_positions(model):
        base_modules(model)[""].module.register_forward_pre_hook(_check_positions, with_kwargs=True)
    model.generate(input_ids=prompt, attention_mask=prompt, max_new_tokens=2)
    return model


def _check_positions(model: Any, args: Any, inputs: dict[str, Any]) -> None:
    """A position past the end of a learned table would ruin the CUDA context, and with it every later request."""
    limit = max_positions(model.config.get_text_config(decoder=True))
    new = inputs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"].shape[1]
    # Versions differ in the keyword that holds the cache.
    if new + sum(each.get_seq_length() for each in inputs.values() if isinstance(each, transformers.Cache)) > limit:
        raise ValueError(f"the prompt and the answer need more than the model's {limit} positions")


class _Loader:
    """It has the methods of `ModelLoader` that the server calls, and is pickled for the model's process."""

    def __init__(self, source: TextModel, load: Callable[[], Any]) -> None:
        source.files.find("generation_config.json")  # It must be in the folder when `load_config` looks there.
        self._folder, self._tokenizer, self._load = str(source.files.folder), source.tokenizer, load

    def load_config(self, model_id: str) -> Any:
        return theirs.ModelLoader().load_config(self._folder)

    def load_processor(self, model_id: str) -> Any:
        return self._tokenizer

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        try:
            return self._load(), self._tokenizer
        except (ImportError, OSError, RuntimeError, ValueError):
            # The command prints the error's message, which names the cause, so this process logs no traceback.
            logging.getLogger(theirs.__name__).disabled = True
            raise


class _InProcessManager(theirs.ModelManager):  # type: ignore[misc]
    def __init__(self, source: TextModel, model: Any, generation_state: Any) -> None:
        self._model, self._tokenizer, self._paused = model, source.tokenizer, Event()
        self._thread = generation_state.get_manager(self.process_model_name(source.name))
        super().__init__(force_model=source.name)

    def load_model_and_processor(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        return self._model, self._tokenizer

    def get_gen_models(self) -> list[dict[str, Any]]:
        """The base class lists every model in the machine's cache."""
        return [{"id": self.force_model, "object": "model", "created": 0, "owned_by": ""}]

    def shutdown(self) -> None:
        """Pause the generating thread for good. The process would abort if it exited with that thread in a kernel."""
        self._model.get_input_embeddings().register_forward_pre_hook(self._pause)
        self._thread.submit(self._pause)
        self._paused.wait()

    def _pause(self, *args: Any) -> None:
        self._paused.set()
        Event().wait()
