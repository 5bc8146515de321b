"""The tokenizer that comes with a model."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from .architecture.meta_model import reading
from .files.model_files import ModelFiles
from .files.tokenizer_files import is_preprocessor_file, is_tokenizer_file


def load_tokenizer(files: ModelFiles, config: Any) -> Any:
    """From files that we fetch: `transformers` would take a chat template that fails to arrive for absent."""
    files.find("chat_template.jinja")
    paths = files.preprocessor_files(is_tokenizer_file, whole=False).values()
    try:
        with reading(f"the tokenizer of {files.source}"):
            return AutoTokenizer.from_pretrained(str(files.folder), config=config, trust_remote_code=False)
    except ValueError:  # `transformers` names no file, and blames a missing package if there is none.
        if not paths:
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


def write_preprocessor_files(folder: Path, files: dict[str, bytes], tokenizer: Any) -> None:
    """Beside a tokenizer that was given, only the processors' files are copied."""
    names = [name for name in files if is_preprocessor_file(name)]
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        names = [name for name in names if not is_tokenizer_file(name) and not (folder / name).exists()]
        if "chat_template.json" in files and not (folder / "chat_template.jinja").exists():
            names.append("chat_template.json")  # It is the processor's, but would hide the new tokenizer's template.
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(files[name])
