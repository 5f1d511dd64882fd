# The GPU's kernels, checked without a GPU: NVRTC compiles them, and the CPU runs the same source.
