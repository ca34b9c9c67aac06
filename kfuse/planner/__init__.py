"""The planner: a function from a batch to its plan, which runs in a worker process and takes no lock of the caller's.

`jobs` are what goes there and what comes back, `work` is what the worker does, and `client` asks it, at once or in the
`background`. `traits` is the little analysis that launching a kernel needs by itself. `starting` and `compilers`
start workers before they are needed.
"""
