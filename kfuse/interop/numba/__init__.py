"""Numba's kernels and arrays on a queue. Compiling the kernels is the job of `kfuse.frontends.numba`.

entries      what the scheduler calls; it installs the rest once the user has imported Numba
catching     `kernel[grid, block](...)` in a region goes to the queue, with `host_arrays` copied in and out
launches     a launch becomes a command, by way of `arguments`
fallback     what kfuse cannot take runs through Numba
arrays       Numba's device arrays are watched, and `streams` orders its own work with the queues'
stand_in     plays Numba's GPU on cpu and sim, with `host_memory`; `startup` installs it when Numba is imported
private      every use of Numba's private run time, but for those of `guests`
"""
