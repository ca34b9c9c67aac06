"""Spells out the truncation in a store that is narrower than its register.

PTX lets `st.b32` take the low half of a 64-bit register, and LLVM 22 relies on that. If the register holds the result
of a floating-point instruction, the assembler of CUDA 13.0 converts its value to an integer instead of taking its bits.
"""

import re

_STORE = re.compile(
    r"(?P<head>(?:@!?[%\w$]+\s+)?(?<![\w.$%])st(?:\.[\w:]+)*\.[bsu](?P<bits>8|16|32)\s+\[[^\]]*\]\s*,)"
    r"(?P<values>\s*(?:\{[^}]*\}|[^,;]*))(?P<cache_policy>[^;]*);"
)
_REGISTER = re.compile(r"%(rs|r|rd)\d+\b")
_REGISTER_BITS = {"rs": 16, "r": 32, "rd": 64}


def truncate_before_storing(ptx: str) -> str:
    """Return PTX that means the same. Its registers must have LLVM's names, which tell their sizes."""
    return _STORE.sub(_rewrite, ptx)


def _rewrite(store: re.Match[str]) -> str:
    bits = int(store["bits"])
    held = max(bits, 16)  # there are no registers of 8 bits
    conversions: list[str] = []

    def narrowed(register: re.Match[str]) -> str:
        if _REGISTER_BITS[register[1]] <= bits:
            return register[0]
        name, source = f"%low{len(conversions)}", 8 if bits == 8 else _REGISTER_BITS[register[1]]
        conversions.append(f".reg .b{held} {name}; cvt.u{held}.u{source} {name}, {register[0]};")
        return name

    values = _REGISTER.sub(narrowed, store["values"])
    if not conversions:
        return store[0]
    return f"{{ {' '.join(conversions)} {store['head']}{values}{store['cache_policy']}; }}"
