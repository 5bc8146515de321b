# 8-bit integer weights with a scale for each output; activations stay in floating point.
scheme: w8a16
group_size: -1
symmetric: true
ignore: [lm_head]
