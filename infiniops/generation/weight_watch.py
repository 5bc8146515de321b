"""Noticing whether the weights that a text's keys and values came from have changed since."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models.checksum import checksum
from ..models.forward.batch import chunk_tokens
from ..nn.narrow_parameter import as_stored
from ..runtime.capture import capture
from ..runtime.cuda_graph import in_branches

_BRANCHES = 8
"""One tensor's sums leave most of a GPU idle, so this many run at once."""


class WeightWatch:
    """Keeps checksums of a model's layers, and of the embeddings of a text's tokens.

    The whole embedding table is most of a small model, so only those rows are read. The model's tensors must stay where
    they are, as its fingerprint shows that they have.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._needs_graph = weakref.ref(model), model.device.type == "cuda"
        self._read_layers: Callable[[], Tensor] = partial(_checksum_of_layers, self._model)
        self._layers: Tensor | None = None
        self._embeddings: list[tuple[Tensor, Tensor]] = []
        """Token ids on the host, and the checksum of their rows."""

    def watch(self, tokens: Tensor) -> None:
        """Take the checksums that a text with these tokens still lacks, without waiting for the device."""
        if self._needs_graph:  # There is a launch for each tensor.
            self._read_layers, self._needs_graph = capture(self._read_layers), False
        if self._layers is None:
            self._layers = self._read_layers().clone()
        if (table := _embedding_table(self._model())) is not None:
            ids = tokens[tokens >= 0].unique()
            self._embeddings.append((ids, _checksum_of_rows(table, ids)))

    def restart(self, compare: bool) -> bool:
        """Forget the text. With `compare`, return whether one was watched and its weights are as they were."""
        layers, embeddings, self._layers, self._embeddings = self._layers, self._embeddings, None, []
        if not compare or layers is None:
            return False
        self._layers = self._read_layers().clone()  # It serves the next text too.
        table: Any = _embedding_table(self._model())
        rows = (torch.equal(before, _checksum_of_rows(table, ids)) for ids, before in embeddings)
        return torch.equal(layers, self._layers) and all(rows)


def _checksum_of_layers(reference: Callable[[], Any]) -> Tensor:
    """The LM head is left out, as no key depends on it. So is a tower that the user has moved to another device."""
    model = reference()
    head, embedding, device = model.get_output_embeddings(), _embedding_table(model), model.device
    modules = (each for each in model.modules() if each is not head)
    tables = (table for each in modules for table in (each._parameters, each._buffers, vars(each)))
    tensors = (value for table in tables for value in table.values() if isinstance(value, Tensor))
    stored = [as_stored(each) for each in tensors if each is not embedding and each.device == device and each.numel()]
    sums = [partial(checksum, stored[first::_BRANCHES]) for first in range(min(len(stored), _BRANCHES))]
    return torch.cat(in_branches(sums, device))


def _embedding_table(model: Any) -> Tensor | None:
    """Any other kind of embedding is read whole, with the layers."""
    embedding = model.get_input_embeddings()
    return embedding.weight if isinstance(embedding, nn.Embedding) else None


def _checksum_of_rows(table: Tensor, ids: Tensor) -> Tensor:
    parts = ids.to(table.device, non_blocking=table.is_cuda).split(chunk_tokens(table.device))
    return torch.cat([checksum([as_stored(table).index_select(0, part)]) for part in parts])
