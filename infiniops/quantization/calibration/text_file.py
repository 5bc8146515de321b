"""Reads a calibration file: plain text, or JSON Lines with a `text` or `messages` key."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...utils.messages import brief
from .tokens import Text, is_conversation

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OPENS_WITH_AN_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were concatenated have a byte-order mark between them.


def read_texts(path: Path) -> list[Text]:
    """Plain text is one text. A file is JSON if its name or its first characters say so."""
    content = _decode(path)
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _OPENS_WITH_AN_OBJECT.match(content)
    texts = [_text_of(*each) for each in _records(path, content)] if is_json else [content.strip()]
    if not (texts := [text for text in texts if (text.strip() if isinstance(text, str) else text)]):
        raise ValueError(f"{path} holds no text to calibrate on")
    return texts


def _decode(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not plain text or JSON Lines in UTF-8 or UTF-16; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def _records(path: Path, content: str) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place. A record may span lines, and an array of records is unpacked."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while (start := _SPACE.match(content, end).end()) < len(content):  # type: ignore[union-attr]
        line += content.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON Lines: {error}") from None
        if isinstance(value, list):
            yield from ((f"{path}, line {line}, item {index}", each) for index, each in enumerate(value, start=1))
        else:
            yield f"{path}, line {line}", value
        line += content.count("\n", start, end)


def _text_of(place: str, record: Any) -> Text:
    keys = record if isinstance(record, dict) else {"text": record}
    messages: Any = keys.get("messages")
    if messages and is_conversation(messages):
        return list(messages)
    if not messages and keys.keys() & {"text", "messages"} and isinstance(text := keys.get("text") or "", str):
        return text
    raise ValueError(
        f'{place}: expected a string under "text", or a list of objects with a role and content under "messages", '
        f"got {brief(record)}"
    )
