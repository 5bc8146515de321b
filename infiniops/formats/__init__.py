"""The weight formats: how each is stored, quantized, dequantized, sharded and concatenated."""
