"""Recognizes the files of a model's tokenizer, processors and chat templates, which together are its preprocessors."""

from fnmatch import fnmatchcase
from pathlib import PurePosixPath

TEMPLATES_FOLDER = "additional_chat_templates"
PREPROCESSOR_FOLDERS = (TEMPLATES_FOLDER, "qformer_tokenizer", "decoder_tokenizer", "protein_tokenizer")

_ALWAYS_READ_BY_TOKENIZERS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_ALWAYS_READ_BY_TOKENIZERS += ["chat_template.jinja", "chat_template.json"]
_ALWAYS_READ = [*_ALWAYS_READ_BY_TOKENIZERS, f"{TEMPLATES_FOLDER}/*.jinja"]
_ALWAYS_READ += ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]

_TOKENIZER_FILES = [*_ALWAYS_READ_BY_TOKENIZERS, "tokenization_*.py", "tekken.json", "*.tiktoken"]
_TOKENIZER_FILES += ["tokenizer.model", "tokenizer.model.v*", "tiktoken.model", "spiece.model", "sentencepiece*.model"]
_TOKENIZER_FILES += ["spm.model", "spm_char.model", "source.spm", "target.spm", "prophetnet.tokenizer", "bpe.codes"]
_TOKENIZER_FILES += ["vocab.json", "vocab.txt", "vocab-src.json", "vocab-tgt.json", "target_vocab.json", "merges.txt"]
_TOKENIZER_FILES += ["entity_vocab.json", "dict.txt", "normalizer.json", "emoji.json", "byte_maps.json"]
_TOKENIZER_FILES += ["word_shape.json", "word_pronunciation.json"]

_PROCESSOR_FILES = ["*processor_config.json", "audio_tokenizer_config.json", "processing_*.py"]
_PROCESSOR_FILES += ["image_processing_*.py", "video_processing_*.py"]


def is_preprocessor_file(name: str) -> bool:
    """Whether a path inside a model's folder is that of a tokenizer's, a processor's or a chat template's file."""
    path = PurePosixPath(name)
    if str(path.parent) == TEMPLATES_FOLDER:
        return path.suffix == ".jinja"
    return str(path.parent) in (".", *PREPROCESSOR_FOLDERS) and _matches(path.name, _TOKENIZER_FILES + _PROCESSOR_FILES)


def is_tokenizer_file(name: str) -> bool:
    """Whether the file belongs to the tokenizer or its templates, so that another tokenizer replaces it."""
    return name.startswith(f"{TEMPLATES_FOLDER}/") or ("/" not in name and _matches(name, _TOKENIZER_FILES))


def is_always_read(name: str) -> bool:
    """Whether any tokenizer or processor in the folder reads the file. Only some classes read a given vocabulary."""
    return _matches(name, _ALWAYS_READ)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
