"""kfuse fuses hand-written GPU kernels at run time without changing a bit of their results."""
