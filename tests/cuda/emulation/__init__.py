"""Runs the CUDA backend with no GPU: its real host code and bindings, and its kernels' own source.

`driver/` stands in for libcuda. `shim/` makes CUDA C++ compile for the host, where the driver runs
each thread as a fiber. It does not run the PTX, and shows nothing of a GPU's rounding or speed.
"""
