"""Runs whole CUDA C++ programs from their sources.

`build` makes an executable of the `inputs` for a `target`, and `process` has `starter` run it as `kfuse exec` would.
`runtime/` is the CUDA runtime that programs get on sim and cpu, where NVIDIA's would refuse the driver.
"""
