"""The tokenizer that comes with a model."""

import json
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from .files import ModelFiles
from .skeleton import reading

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "spiece.model"]
TOKENIZER_FILES += ["sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"]
TOKENIZER_FILES += ["special_tokens_map.json", "chat_template.jinja", "chat_template.json"]
TOKENIZER_FILES += ["preprocessor_config.json", "processor_config.json"]
TEMPLATES_FOLDER = "additional_chat_templates"


def load_tokenizer(files: ModelFiles, config: Any) -> Any:
    try:
        with reading(f"the tokenizer of {files.source}"):
            return AutoTokenizer.from_pretrained(files.source, config=config, trust_remote_code=False)
    except ValueError:  # `transformers` names no file, and blames a missing package if there is none.
        if not (paths := _paths(files)):
            raise FileNotFoundError(f"{files.source} has no tokenizer, such as a tokenizer.json") from None
        for path in paths:
            if path.suffix == ".json":
                with reading(f"{path}, which must be JSON in UTF-8 with no byte-order mark"):
                    json.loads(path.read_text(encoding="utf-8"))
        raise


def encode_prompt(tokenizer: Any, prompt: str) -> Tensor:
    """[1, T]: a user's chat message, if there is a template."""
    try:
        prompt.encode()
    except UnicodeError as error:
        raise ValueError(f"the prompt is not text in the locale's encoding: {error}") from None
    if tokenizer.chat_template:
        with reading(f"the chat template of {tokenizer.name_or_path}"):
            chat = [{"role": "user", "content": prompt}]
            encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    input_ids: Tensor = encoded["input_ids"]
    if not input_ids.numel():
        raise ValueError("the prompt has no tokens: it is empty, or the model comes without a tokenizer")
    return input_ids


def tokenizer_to_copy(source: str) -> dict[str, Path]:
    """Its files, and any further chat templates beside them, by their places in a model's folder."""
    try:
        paths = _paths(ModelFiles(source)) if source else []
    except FileNotFoundError:
        warnings.warn(f"hf.save: saving no tokenizer, as the model's source {source} is gone", stacklevel=3)
        return {}
    templates = paths[0].parent.glob(f"{TEMPLATES_FOLDER}/*.jinja") if paths else ()
    return {str(path.relative_to(paths[0].parent)): path for path in (*paths, *templates)}


def _paths(files: ModelFiles) -> list[Path]:
    return [path for name in TOKENIZER_FILES if (path := files.find(name))]
