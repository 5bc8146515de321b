# fp8 weights with a scale for each 128 x 128 block; fp8 activations with a scale for each 128 columns.
scheme: fp8_block
ignore: [lm_head]
