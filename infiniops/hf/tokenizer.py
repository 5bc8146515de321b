"""Loads a model's tokenizer and encodes a prompt with it."""

import json
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from .errors import errors_from_reading
from .files import ModelFiles
from .files.tokenizer_files import is_tokenizer_file


def load_tokenizer(files: ModelFiles, config: Any) -> Any:
    """We fetch the files, because `transformers` treats a chat template that fails to download as absent."""
    files.find("chat_template.jinja")
    paths = files.preprocessor_files(is_tokenizer_file, complete=False).values()
    try:
        with errors_from_reading(f"the tokenizer of {files.source}"):
            return AutoTokenizer.from_pretrained(str(files.folder), config=config, trust_remote_code=False)
    except ValueError:  # Its error names no file, and blames a missing package if there is no tokenizer.
        if not paths:
            raise FileNotFoundError(f"{files.source} has no tokenizer, such as a tokenizer.json") from None
        for path in paths:
            if path.suffix == ".json":
                with errors_from_reading(f"{path}, which must be JSON in UTF-8 with no byte-order mark"):
                    json.loads(path.read_text(encoding="utf-8"))
        raise


def encode_prompt(tokenizer: Any, prompt: str) -> Tensor:
    """Return token ids [1, T]. If the tokenizer has a chat template, the prompt becomes a user's message."""
    try:
        prompt.encode()
    except UnicodeError as error:
        raise ValueError(f"the prompt is not text in the locale's encoding: {error}") from None
    if tokenizer.chat_template:
        with errors_from_reading(f"the chat template of {tokenizer.name_or_path}"):
            chat = [{"role": "user", "content": prompt}]
            encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    input_ids: Tensor = encoded["input_ids"]
    if not input_ids.numel():
        raise ValueError("the prompt has no tokens: it is empty, or the model comes without a tokenizer")
    return input_ids
