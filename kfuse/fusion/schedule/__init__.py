"""Chooses which launches form groups, and the order of the kernels that they become."""
