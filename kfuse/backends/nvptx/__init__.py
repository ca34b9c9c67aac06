"""LLVM IR to PTX, and PTX to machine code. Nothing here needs a driver."""
