# The tilings that beat the kernels' rules on an NVIDIA H100 80GB HBM3, from scripts/tune.
{}
