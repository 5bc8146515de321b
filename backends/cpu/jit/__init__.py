"""How the CPU's kernels are written, compiled and run: a vector layer over LLVM, and a pool of threads."""
