"""llama.cpp's side: a model file, and the user's `llama-quantize` and `llama-bench`."""

import json
import math
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import torch

from .shapes import CONTEXT, Shape

_ALIGNMENT = 32
_UINT32, _FLOAT32, _STRING = 4, 6, 8
"""GGUF's numbers for the types of its settings."""


class LlamaCpp:
    def __init__(self, llama_bench: Path) -> None:
        """`llama-quantize` must lie beside `llama-bench`, as it does in a build or an installation of llama.cpp."""
        if (bench := shutil.which(llama_bench.expanduser()) or shutil.which(llama_bench.absolute())) is None:
            raise ValueError(f"--llama-bench must name llama.cpp's llama-bench, but {llama_bench} is not a program")
        if (quantize := shutil.which("llama-quantize", path=Path(bench).parent)) is None:
            raise ValueError(f"the comparison needs llama.cpp's llama-quantize in the folder of {bench}")
        self._bench, self._quantize = bench, quantize

    def quantize(self, model: Path, kind: str) -> Path:
        """Write a copy of a float16 model beside it, in a type such as "Q4_0"."""
        _run(self._quantize, model, quantized := model.with_name(f"{kind}.gguf"), kind)
        return quantized

    def rate(self, model: Path, prompt: int, new: int) -> float:
        """Tokens a second on PyTorch's number of threads, for a `prompt` or for `new` tokens. The other must be 0."""
        options = "-t", torch.get_num_threads(), "-p", prompt, "-n", new, "-r", 1, "-ngl", 0, "-o", "json"
        output = _run(self._bench, "-m", model, *options)
        try:
            return float(json.loads(output)[0]["avg_ts"])
        except (ValueError, LookupError, TypeError):
            raise RuntimeError(f"{self._bench} printed no result of llama-bench's: {output!r:.200}") from None


def _run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}: {done.stderr.strip()[-400:]}")
    return done.stdout


def write_model(path: Path, shape: Shape) -> None:
    """Write a GGUF file (version 3) with random float16 weights and no vocabulary."""
    settings, tensors = _settings(shape), _tensors(shape)
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings)), 0
    for name, value in settings.items():
        header += _string(name) + _typed(value)
    for name, sizes in tensors.items():  # Type 1 is float16, for matrices, and type 0 is float32.
        header += _string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes[::-1], len(sizes) - 1, offset)
        offset += math.prod(sizes) * 4 // len(sizes)  # The widths are multiples of 32, so no tensor needs padding.
    noise = np.random.default_rng(0).normal(0, 0.02, 2**20 + 7).astype("<f2")
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % _ALIGNMENT))
        for sizes in tensors.values():
            file.write((np.resize(noise, sizes) if len(sizes) == 2 else np.ones(sizes, "<f4")).data)


def _settings(shape: Shape) -> dict[str, str | int | float]:
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "none",
        "llama.block_count": shape.layers,
        "llama.context_length": CONTEXT,
        "llama.embedding_length": shape.hidden,
        "llama.feed_forward_length": shape.intermediate,
        "llama.vocab_size": shape.vocabulary,
        "llama.attention.head_count": shape.heads,
        "llama.attention.head_count_kv": shape.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }


def _tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, wide, keys = shape.hidden, shape.intermediate, shape.hidden // shape.heads * shape.kv_heads
    outputs = {
        "attn_q": hidden,
        "attn_k": keys,
        "attn_v": keys,
        "attn_output": hidden,
        "ffn_gate": wide,
        "ffn_up": wide,
    }
    layer: dict[str, tuple[int, ...]] = {name: (size, hidden) for name, size in outputs.items()}
    layer |= {"ffn_down": (hidden, wide), "attn_norm": (hidden,), "ffn_norm": (hidden,)}
    layers = {f"blk.{index}.{name}.weight": sizes for index in range(shape.layers) for name, sizes in layer.items()}
    return {"token_embd.weight": (shape.vocabulary, hidden), "output_norm.weight": (hidden,)} | layers


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def _typed(value: str | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    return struct.pack("<II", _UINT32, value) if isinstance(value, int) else struct.pack("<If", _FLOAT32, value)
