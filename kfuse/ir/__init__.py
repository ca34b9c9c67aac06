"""A small mutable model of LLVM IR, and the one door to llvmlite, whose bindings cannot edit instructions."""
