"""Calibration files as people save them."""

import json

import pytest

from infiniops.quantization.calibration.text_file import read_texts

CHAT = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Ici."}]
RECORDS, TEXTS = [{"id": 1, "text": "Un\u2028café.\nDeux."}, {"messages": CHAT}], ["Un\u2028café.\nDeux.", CHAT]
LINES = "".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in RECORDS)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    assert read(tmp_path, "a.jsonl", LINES.replace("\n", newline).encode(encoding)) == TEXTS
    assert read(tmp_path, "a.txt", f"Café{newline}{newline}{{x}}{newline}".encode(encoding)) == ["Café\n\n{x}"]


@pytest.mark.parametrize("name", ["a.JSONL", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        LINES.strip(),
        LINES.replace("\n", "\n\n\ufeff"),
        LINES + '{"text": ""}\n{"messages": []}\n{"text": null}',
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(each, indent=2) for each in RECORDS),
    ],
)
def test_layouts_of_json(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (" \n", "holds no text"),
        (LINES + '{"text": "cut', "line 3"),
        (LINES + '\n{"prompt": "a"}', 'line 4: expected a string under "text"'),
        ('{"text": 5}', "line 1: expected"),
        ('{"messages": "hello"}', "line 1: expected"),
        (LINES.replace("\u2028", "").encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_fault_is_named(tmp_path, content, says):
    with pytest.raises(ValueError, match=says):
        read(tmp_path, "a.jsonl", content)
