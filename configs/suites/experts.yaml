# Whole blocks of experts, with their routers.

# Qwen3-30B-A3B
- workloads: [moe_w4a16, moe_fp8_block, route, linear_route]
  m: [1, 16, 64, 256, 4096]
  experts: 128
  top_k: 8
  hidden: 2048
  intermediate: 768

# gpt-oss-20b
- workloads: moe_mxfp4
  m: [1, 16, 64, 256, 4096]
  experts: 32
  top_k: 4
  hidden: 2880
  intermediate: 2880
