# FP4 (E2M1) weights with an fp8 scale for each 16 inputs and a float32 one for each matrix; activations stay in
# floating point.
scheme: nvfp4
ignore: [lm_head]
