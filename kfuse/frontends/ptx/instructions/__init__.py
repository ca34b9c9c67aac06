"""The meaning of PTX's instructions in LLVM IR, a file to a family. `table` puts them together.

Lifted code uses, in order of preference:

1. LLVM's instructions and generic intrinsics, where they agree with PTX on every input and NVPTX selects them well.
2. Inline assembly without side effects, one instruction in each, for other arithmetic.
3. NVVM's intrinsics for special registers, barriers and warp operations.
4. Inline assembly that clobbers memory, for anything else.
"""
