"""`quant_method: "fbgemm_fp8"`."""

from ..config import QuantizationConfig
from ..nn import LinearFP8
from ..utils.checks import FP8
from .format import Format, Keys, names, setting, skip_list
from .stored_layer import StoredLayer


class FBGEMM(Format):
    def __init__(self, keys: Keys) -> None:
        self._limit = float(setting(keys, "activation_scale_ub", default=1200))
        if not self._limit > 0:
            raise ValueError(f"activation_scale_ub must be positive, got {self._limit}")
        self.config = QuantizationConfig("fp8", ignore=skip_list(names(keys, "modules_to_not_convert")))

    def read(self, layer: StoredLayer) -> LinearFP8:
        n, k = layer.shape
        codes, scale = layer.take("weight", (FP8,), (n, k)), layer.take_weight_scale("weight_scale", 448, (n, 1), (n,))
        layer.drop_input_scale()
        # Capping the maximum from which a token's scale comes saturates all that lies past the cap.
        return LinearFP8.from_codes(codes, scale, input_limit=self._limit)
