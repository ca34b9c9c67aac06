"""LLVM IR from any producer, brought into the vocabulary of lifted PTX."""

from kfuse.frontends.llvm_ir.source import LlvmSource, is_bitcode

__all__ = ["LlvmSource", "is_bitcode"]
