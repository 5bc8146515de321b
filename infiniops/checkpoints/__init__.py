"""Reads and writes the tensors of quantized layers, given each layer's `LayerScheme`. It needs no `transformers`.

`config/parsers/__init__.py` lists the steps that add a checkpoint format.
"""

from .compressed_tensors_writer import WRITERS, check_writable, write_layer
from .reading import READERS, check_layers, infer_layer, read_layer
from .stored_layer import StoredLayer

__all__ = [
    "READERS",
    "WRITERS",
    "StoredLayer",
    "check_layers",
    "check_writable",
    "infer_layer",
    "read_layer",
    "write_layer",
]
