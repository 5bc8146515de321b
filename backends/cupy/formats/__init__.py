"""The weight formats as the CUDA kernels see them, and their prepacked layout."""
