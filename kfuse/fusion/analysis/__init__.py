"""What a kernel may do (`summary`), and which bytes each thread of a launch touches (`footprint`)."""
