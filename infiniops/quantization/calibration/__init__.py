"""Calibration: choosing 4-bit weights by GPTQ, so that each layer's outputs change least on sample text.

It starts from the model rounded to nearest, which fits on the device and can sample the text (`tokens`, `sampling`).
`calibrate` then replays one block at a time (`blocks`) with its float weights (`originals`), sums the `hessians` of
its layers, and overwrites their codes and scales with the result of `gptq` on the format's `grids`.
"""
