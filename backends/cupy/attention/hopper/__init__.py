"""The launcher of the attention kernels that need Hopper."""
