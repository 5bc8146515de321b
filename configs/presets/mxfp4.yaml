# FP4 (E2M1) weights with a power of two for each 32 inputs; activations stay in floating point.
scheme: mxfp4
ignore: [lm_head]
