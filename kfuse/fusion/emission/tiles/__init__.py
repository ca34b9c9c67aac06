"""The kernel of a time loop: overlapped tiles in registers, each of which runs several steps."""
