# int8 weights with a scale for each output; int8 activations with a scale for each token.
scheme: w8a8
ignore: [lm_head]
