"""The files that a model's tokenizer, processors and chat templates are kept in."""

from fnmatch import fnmatchcase
from pathlib import PurePosixPath

TEMPLATES_FOLDER = "additional_chat_templates"
FOLDERS = (TEMPLATES_FOLDER, "qformer_tokenizer", "decoder_tokenizer", "protein_tokenizer")

_OF_PROCESSORS = ["*processor_config.json", "audio_tokenizer_config.json", "processing_*.py"]
_OF_PROCESSORS += ["image_processing_*.py", "video_processing_*.py"]
_OF_TOKENIZERS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_OF_TOKENIZERS += ["chat_template.jinja", "chat_template.json", "tokenization_*.py", "tekken.json", "*.tiktoken"]
_OF_TOKENIZERS += ["tokenizer.model", "tokenizer.model.v*", "tiktoken.model", "spiece.model", "sentencepiece*.model"]
_OF_TOKENIZERS += ["spm.model", "spm_char.model", "source.spm", "target.spm", "prophetnet.tokenizer", "bpe.codes"]
_OF_TOKENIZERS += ["vocab.json", "vocab.txt", "vocab-src.json", "vocab-tgt.json", "target_vocab.json", "merges.txt"]
_OF_TOKENIZERS += ["entity_vocab.json", "dict.txt", "normalizer.json", "emoji.json", "byte_maps.json"]
_OF_TOKENIZERS += ["word_shape.json", "word_pronunciation.json"]
_ALWAYS_READ = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_ALWAYS_READ += ["chat_template.jinja", "chat_template.json", f"{TEMPLATES_FOLDER}/*.jinja"]
_ALWAYS_READ += ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]


def is_preprocessor_file(name: str) -> bool:
    """`name` is a file's path inside a model's folder."""
    path = PurePosixPath(name)
    if str(path.parent) == TEMPLATES_FOLDER:
        return path.suffix == ".jinja"
    return str(path.parent) in (".", *FOLDERS) and _matches(path.name, _OF_TOKENIZERS + _OF_PROCESSORS)


def is_tokenizer_file(name: str) -> bool:
    """Whether another tokenizer takes the file's place."""
    return name.startswith(f"{TEMPLATES_FOLDER}/") or ("/" not in name and _matches(name, _OF_TOKENIZERS))


def is_always_read(name: str) -> bool:
    """Whether it would change any tokenizer or processor beside it, unlike the vocabulary of one class."""
    return _matches(name, _ALWAYS_READ)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
