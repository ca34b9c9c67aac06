"""CUDA C++, PTX and LLVM IR become kernels that hold normalised LLVM IR."""
