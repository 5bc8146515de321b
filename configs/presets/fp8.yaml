# fp8 weights with a scale for each output; fp8 activations with a scale for each token.
scheme: fp8
ignore: [lm_head]
