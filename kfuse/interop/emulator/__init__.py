"""A CUDA driver made of `sim` or `cpu`, which stands behind the forwarder where there is no GPU.

`client/` is the library that the program loads. It passes each call to a process of `server`, which runs it at once.
"""
