"""Reads `%tid.x` and its kin."""

from kfuse.frontends.semantics import CONSTRAINTS
from kfuse.ir.builder import Builder
from kfuse.ir.types import I1, I32, I64, PTR, Type
from kfuse.ir.values import Assembly, Value

_VECTORS = ("tid", "ntid", "ctaid", "nctaid", "clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
_SCALARS = (
    *(f"{vector}.{axis}" for vector in _VECTORS for axis in "xyzw"),
    *(f"lanemask_{relation}" for relation in ("eq", "le", "lt", "ge", "gt")),
    *(f"envreg{number}" for number in range(32)),
    *("laneid", "warpid", "nwarpid", "smid", "nsmid", "clock", "globaltimer_lo", "cluster_ctarank", "cluster_nctarank"),
)
_INTRINSICS: dict[str, tuple[str, Type]] = {
    **{f"%{name}": (name.replace("_", "."), I32) for name in _SCALARS},
    **{f"%{name}": (name, I32) for name in ("dynamic_smem_size", "total_smem_size", "aggr_smem_size")},
    **{f"%{name}": (name, I64) for name in ("clock64", "globaltimer")},
}
_WITHOUT_INTRINSIC: dict[str, Type] = {
    **{f"%pm{number}": I32 for number in range(8)},
    **{f"%pm{number}_64": I64 for number in range(8)},
    **{f"%reserved_smem_offset_{which}": I32 for which in ("begin", "end", "cap", "0", "1")},
    "%clock_hi": I32,
    "%globaltimer_hi": I32,
    "%gridid": I64,
    "%current_graph_exec": I64,
    "%is_explicit_cluster": I1,
}


def read_special_register(builder: Builder, name: str) -> Value | None:
    """Return the register's value, or None if PTX has none of this name."""
    if name in _INTRINSICS:
        suffix, of = _INTRINSICS[name]
        return builder.call(of, f"llvm.nvvm.read.ptx.sreg.{suffix}")
    if name in _WITHOUT_INTRINSIC:
        of = _WITHOUT_INTRINSIC[name]
        template = f"mov.{'pred' if of == I1 else f'u{8 * of.size}'} $0, {name};"
        return builder.call(
            of, Assembly(PTR, template, f"={CONSTRAINTS[of]}", side_effects=True), attributes=("nounwind",)
        )
    return None
