"""CUDA C++: NVRTC, its headers and its cache, and what the source says of parameters."""
