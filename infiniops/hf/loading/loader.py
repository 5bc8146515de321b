"""The steps of one load, before and after `transformers` reads the tensors that are not ours."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...config import QuantizationConfig
from ...config.checkpoint_settings import INLINE_KEYS, KV_CACHE_KEY
from ...models.sharding import Parallelism
from ...nn import QuantizedLinear
from ...nn.narrow_parameter import narrow_
from ...quantization.calibration.originals import Originals
from ...quantization.convert import Progress, mark_quantized, set_kv_cache
from ..architecture.meta_model import MetaModel
from ..architecture.model_classes import configs_of, untie_embeddings
from ..files import ModelFiles
from ..files.manifest import FILES_KEY
from ..files.passthrough import keep_passthrough
from .checkpoint import Checkpoint
from .internals import LoadingReport, on_loading_report
from .layers import Layers
from .placement import Placement


@dataclass
class Loader:
    config: QuantizationConfig | None
    files: ModelFiles
    placement: Placement
    parallelism: Parallelism | None = None
    progress: Progress | None = None
    keeps_unused: bool = True
    """Whether a save of the model is to include the checkpoint's tensors that it does not load."""
    originals: Originals | None = None
    """If given, it receives the float weights of the layers that are quantized."""
    caller: str = "hf.load"
    """The name that messages begin with."""
    is_running: bool = field(default=False, init=False)
    """Whether one of the steps has begun and not ended, which tells our errors from those of `transformers`."""

    def __post_init__(self) -> None:
        """Unsupported settings are refused here, before `hf.load` fetches the weights."""
        self._stored_config = self.files.quantization_config

    def prepare(self, model: Any, conversions: Sequence[object]) -> None:
        """Check the checkpoint against the model, which is still on the meta device, and withhold its linear layers."""
        self.is_running = True
        for config in configs_of(model.config):  # These describe the files, and would be stale in a saved copy.
            for key in (*INLINE_KEYS, KV_CACHE_KEY, FILES_KEY):
                vars(config).pop(key, None)
        self._checkpoint = Checkpoint(self.files, self.files.tensors(), MetaModel(model, conversions, model.config))
        self.layers = Layers(model, self.files, self._checkpoint, self.config)
        model.all_tied_weights_keys = self._checkpoint.ties
        on_loading_report(model, self._receive)
        self.is_running = False

    def finish(self, model: Any) -> bool:
        """Load the linear layers and move the model. Return whether any of them is quantized."""
        self.is_running, files = True, self.files
        self._checkpoint.check_loaded(self._report)
        model.name_or_path = model.config.name_or_path = files.source if files.commit else str(files.folder)
        if self.placement.is_cpu:  # Both forms exist for a moment, which is best before the layers take their memory.
            _narrow_weight(_embedding_of(model))
        is_quantized = self.layers.load(self.placement, self.parallelism, self.progress, self.originals, self.caller)
        if isinstance(model.get_output_embeddings(), QuantizedLinear):
            untie_embeddings(model.config)
            model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        set_kv_cache(model, (self.config.kv_cache if self.config else None) or files.settings.kv_cache)
        if is_quantized and (quantized_by := self._stored_config if self._checkpoint.is_quantized else self.config):
            mark_quantized(model, quantized_by)
        if self.parallelism is None:
            keep_passthrough(model, files, self._checkpoint.unused if self.keeps_unused else {})
        self.placement.move(model.requires_grad_(False))
        if self.placement.is_cpu:
            _narrow_weight(_embedding_of(model))
            _narrow_weight(model.get_output_embeddings())
        self.is_running = False
        return is_quantized

    def _receive(self, report: LoadingReport) -> None:
        self._checkpoint.drop_known(report)
        self._report = report


def _narrow_weight(module: nn.Module | None) -> None:
    """The values decide, and not the file's dtype, because `hf.save` writes a float32 model's tensors in float32."""
    if isinstance(module, nn.Linear | nn.Embedding):
        narrow_(module.weight.requires_grad_(False))


def _embedding_of(model: Any) -> Any:
    with suppress(NotImplementedError):  # A model of images or sound may have none.
        return model.get_input_embeddings()
