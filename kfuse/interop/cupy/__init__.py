"""CuPy's kernels and captured work on a queue.

entries   what the scheduler calls; it imports the rest once the user has imported CuPy
kernels   CuPy's kernels are lifted from their source, and `RawKernel`s are launched
capture   CuPy's work in a recording becomes commands, with `memory` as its allocator
cublas    CuPy's calls of cuBLAS, which it would refuse to capture
private   every other use of CuPy's private API, but for those of `guests`
"""
