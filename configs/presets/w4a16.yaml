# 4-bit weights with a scale and a zero point for each group; activations stay in floating point.
scheme: w4a16
group_size: 128
symmetric: false
ignore: [lm_head]
