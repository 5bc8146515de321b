"""The GEMMs: `scaled_mm` for 8-bit tensors, and one kernel for a `QuantizedWeight` of any format."""
