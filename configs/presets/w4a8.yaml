# 4-bit weights with a scale and a zero point for each group; int8 activations with a scale for each token.
scheme: w4a8
group_size: 128
symmetric: false
ignore: [lm_head]
