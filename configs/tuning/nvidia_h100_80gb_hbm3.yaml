# The tilings that beat the kernels' rules on an NVIDIA H100 80GB HBM3, from scripts/tune.
cupy.linear_w4:
  w4 32x28672x4096: {tokens: 32, outputs: 128, multicast: 1, splits: 1, depth: 8}
  w4_act_order 1x4096x4096: {tokens: 1, row_tiles: 1, row_warps: 1, k_warps: 8, stages: 3, cluster: 1}
cupy.scaled_mm:
  int8 16x6144x4096: {tokens: 16, row_tiles: 3, row_warps: 1, k_warps: 8, stages: 3, cluster: 1}
  int8 256x28672x4096: {tokens: 128, outputs: 112, cluster: 2, depth: 1}
  fp8 256x28672x4096: {tokens: 128, outputs: 112, cluster: 2, depth: 1}
  fp8_block 1x4096x4096: {tokens: 1, row_tiles: 2, row_warps: 1, k_warps: 16, stages: 4, cluster: 1}
  fp8_block 1x28672x4096: {tokens: 16, outputs: 112, cluster: 1, depth: 4}
  fp8_block 1x4096x14336: {tokens: 1, row_tiles: 2, row_warps: 1, k_warps: 16, stages: 4, cluster: 1}
  fp8_block 256x4096x14336: {tokens: 64, outputs: 128, cluster: 2, depth: 2}
  fp8_exact 256x6144x4096: {tokens: 128, outputs: 96, cluster: 2, depth: 1}
  fp8_block 1x6144x4096: {tokens: 16, outputs: 48, cluster: 1, depth: 8}
  fp8_block 16x4096x14336: {tokens: 16, outputs: 32, cluster: 1, depth: 8}
