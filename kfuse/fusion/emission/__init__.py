"""Turns a legal group into one kernel of LLVM IR."""
