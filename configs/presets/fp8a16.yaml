# fp8 weights with a scale for each output; activations stay in floating point.
scheme: fp8a16
ignore: [lm_head]
