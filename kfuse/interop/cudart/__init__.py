"""Runs whole CUDA C++ programs: nvcc compiles them, and kfuse stands in for the CUDA runtime.

`process` starts a `child`, which has `build` make a library of the program and `shim.cpp`, and calls its `main`. By way
of `abi`, the program's calls then reach the methods of the same names in `memory`, `copies`, `kernels`, `streams` and
`queries`. Those share one queue, which is in `work`.
"""
