"""The cases: each rule of the instruction table, in the forms that sm_90 has."""

from backends.hardware.kernels import cases

INT, WORD, BITS = "{s,u}{16,32,64}", "{s,u}{32,64}", "b{16,32,64}"
ANY_INT, F16, BF16, HALF = "{s,u}{8,16,32,64}", "f16{,x2}", "bf16{,x2}", "{f16,bf16}{,x2}"
MODE, WHOLE, FTZ, SAT = "{rn,rz,rm,rp}", "{rni,rzi,rmi,rpi}", "{,.ftz}", "{,.sat}"
RELATION = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"
UNARY, BINARY, TERNARY = "T S", "T S S", "T S S S"


def with_constants(mnemonics, signature, constants, code="$op d, $a, #;"):
    """A constant operand takes other paths through the lifter and through LLVM."""
    return [case for each in constants.split() for case in cases(mnemonics, signature, code.replace("#", each))]


def in_chain(mnemonics, operands, before, after):
    """Return cases for the result and for the flag, between instructions that set the flag and read it."""
    start, sources = f"selp.b32 t, -1, 0, $e; {before}.cc.u32 t, 1, t;", ", ".join(("$a", "$b", "$c")[:operands])
    flag = f".reg .$B x; {start} $op x, {sources}; {after}.u32 d, 0, 0;"
    setters = " ".join(case.mnemonic for case in cases(mnemonics, "T") if ".cc" in case.mnemonic)
    return cases(mnemonics, "T T T T pred", f"{start} $op d, {sources};") + cases(setters, "u32 T T T pred", flag)


INTEGERS = [
    *cases(f"{{add,sub,div,rem,min,max}}.{INT} {{add,min,max}}.{{s,u}}16x2 {{add,sub}}.sat.s32", BINARY),
    *cases(f"mul.{{lo,hi}}.{INT} mul24.{{lo,hi}}.{{s,u}}32 {{min,max}}.relu.{{s32,s16x2}}", BINARY),
    *cases(f"mad.{{lo,hi}}.{INT} mad24.{{lo,hi}}.{{s,u}}32 {{mad,mad24}}.hi.sat.s32 sad.{INT}", TERNARY),
    *cases("mul.wide.{s,u}{16,32}", "W T T"),
    *cases("mad.wide.{s,u}{16,32}", "W T T W"),
    *cases("{dp4a,dp2a.lo,dp2a.hi}.{s,u}32.{s,u}32", TERNARY),
    *cases("{abs,neg}.s{16,32,64}", UNARY),
    *with_constants(f"{{div,rem}}.{WORD}", UNARY, "-1 7 16"),
]
CARRIES = [
    *in_chain(f"{{add.cc,addc,addc.cc}}.{WORD}", 2, "add", "addc"),
    *in_chain(f"{{sub.cc,subc,subc.cc}}.{WORD}", 2, "sub", "subc"),
    *in_chain(f"mad.{{lo,hi}}.cc.{WORD} madc.{{lo,hi}}{{,.cc}}.{WORD}", 3, "add", "addc"),
    *in_chain("addc.cc.u{32,64}", 2, "sub", "subc"),
    *in_chain("subc.cc.u{32,64}", 2, "add", "addc"),
]
BITWISE = [
    *cases(f"{{and,or,xor}}.{{pred,{BITS}}}", BINARY),
    *cases(f"not.pred {{not,cnot}}.{BITS} brev.b{{32,64}}", UNARY),
    *with_constants("lop3.b32", TERNARY, "0 0x1b 0x80 0x96 0xca 0xe8 0xff", "$op d, $a, $b, $c, #;"),
    *cases(f"shl.{BITS} shr.{BITS} shr.{INT} szext.{{wrap,clamp}}.{{s,u}}32", "T T count"),
    *with_constants(f"shl.{BITS} shr.{INT}", UNARY, "15 32 70"),
    *cases("shf.{l,r}.{wrap,clamp}.b32", "T T T count"),
    *cases(f"{{popc,clz}}.b{{32,64}} bfind{{,.shiftamt}}.{WORD}", "u32 T"),
    *cases(f"bfe.{WORD}", "T T field field"),
    *cases("bfi.b{32,64}", "T T T field field"),
    *cases("bfe.{s,u}32", "T T count count"),  # PTX allows 0 to 255, and in 64 bits a GPU does not wrap the rest
    *cases("bfi.b32", "T T T count count"),
    *cases("bmsk.{wrap,clamp}.b32", "T count count"),
    *cases("prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}", TERNARY),
    *with_constants("prmt.b32", BINARY, "0x5140 0x8b3f", "$op d, $a, $b, #;"),
]
VIDEO = cases(
    "v{add,sub,absdiff,min,max}{2,4}.{u32.u32.u32,s32.s32.s32,u32.s32.u32}{,.sat,.add} vsub{2,4}.s32.u32.s32.sat",
    "u32 u32 u32 u32",
)
FLOATS = [
    *cases(f"{{add,sub,mul}}{{,.{MODE}}}{FTZ}.f32 {{add,sub,mul}}{{,.rm}}{FTZ}.sat.f32", BINARY),
    *cases(f"{{add,sub,mul}}{{,.{MODE}}}.f64 div.{MODE}{{{FTZ}.f32,.f64}} copysign.f{{32,64}}", BINARY),
    *cases(f"fma.{MODE}{{{FTZ}{SAT}.f32,.f64}} mad.{{rn,rz}}{{{FTZ}.f32,.f64}}", TERNARY),
    *cases(f"{{rcp,sqrt}}.{MODE}{{{FTZ}.f32,.f64}} {{abs,neg}}{{{FTZ}.f32,.f64}}", UNARY),
    *cases(f"{{min,max}}{FTZ}{{,.NaN}}{{,.xorsign.abs}}.f32 {{min,max}}.f64", BINARY),
    *with_constants("{add,mul,min,max,div.rn}.f32", UNARY, "0f00000000 0f80000000 0f3F800000"),
]
HALVES = [
    *cases(f"{{add,sub,mul}}{FTZ}{SAT}.{F16} {{add,sub,mul}}.rn.{HALF}", BINARY),
    *cases(f"fma.rn{FTZ}{{,.sat,.relu}}.{F16} fma.rn{{,.relu}}.{BF16}", TERNARY),
    *cases(f"{{abs,neg}}.{HALF} {{abs,neg}}.ftz.{F16}", UNARY),
    *cases(f"{{min,max}}{{,.NaN}}{{,.xorsign.abs}}.{HALF} {{min,max}}.ftz{{,.NaN}}.{F16}", BINARY),
]
APPROXIMATIONS = [
    *cases(f"{{rcp,sqrt,rsqrt,sin,cos,lg2,ex2}}.approx{FTZ}.f32 rcp.approx.ftz.f64 rsqrt.approx{FTZ}.f64", UNARY),
    *cases(f"tanh.approx.{{f32,{HALF}}} ex2.approx.{F16} ex2.approx.ftz.{BF16}", UNARY),
    *cases(f"div.{{approx,full}}{FTZ}.f32", BINARY),
]
_BOTH = "selp.b32 t, 1, 0, p; selp.b32 u, 2, 0, q; or.b32 d, t, u;"
COMPARISONS = [
    *cases(f"setp.{{eq,ne}}.{BITS} setp.{{lt,ge}}.{INT} setp.{{eq,le,gt}}.{{s,u}}32", "pred S S"),
    *cases(f"setp.{{lo,ls,hi,hs}}.u32 setp.{RELATION}{FTZ}.f32", "pred S S"),
    *cases("setp.{eq,ne,lt,geu,nan}.{f64,f16,bf16,ftz.f16}", "pred S S"),
    *cases("setp.{eq,ltu,num}.{f16x2,bf16x2,ftz.f16x2}", "u32 S S", f"$op p|q, $a, $b; {_BOTH}"),
    *cases("setp.lt.{and,or,xor}.{s32,f32,f16x2}", "u32 S S pred", f"$op p|q, $a, $b, !$c; {_BOTH}"),
    *with_constants("setp.{eq,lt,geu}.ftz.f32", "pred S", "0f00000000 0f00000001 0f00800000 0f80800000"),
    *cases(f"set.ne.u32.{BITS} set.lt.{{s32,f32}}.{INT} set.gt.{{f16,bf16}}.{{s32,u64}}", BINARY),
    *cases("set.{le,neu}.{{u32,s32,f32,f16,bf16}.f{32,64},{u16,s16,u32,s32}.{f16,bf16},{f16,bf16}.f16}", BINARY),
    *cases("set.eq.ftz.{{u32,s32,f32,f16}.f32,{u16,s16,u32,f16}.f16,{u32,s32,f16x2}.f16x2}", BINARY),
    *cases("set.{le,neu}.{{u32,s32,f16x2}.f16x2,{u32,s32,bf16x2}.bf16x2}", BINARY),
    *cases("set.lt.{and,or,xor}.{u32.s32,f32.f32,f16x2.f16x2}", "T S S pred"),
    *cases(f"selp.{{{BITS},{INT},f32,f64}}", "T T T pred"),
    *cases(f"slct.{{{BITS},{INT},f32,f64}}.{{s32,f32}} slct.ftz.{{b32,f64}}.f32", "T T T S"),
    *cases("testp.{finite,infinite,number,notanumber,normal,subnormal}.f{32,64}", "pred S"),
]
_SATURATING = "{s8,u8}.{s,u}{16,32,64} {s,u}16.{s,u}{32,64} {s,u}32.{s,u}64 u{8,16,32,64}.s8 u{16,32,64}.s16"
_SATURATING += " u{32,64}.s32 u64.s64 s8.u8 s16.u16 s32.u32 s64.u64"
INTEGER_CONVERSIONS = [
    *cases(f"cvt.{ANY_INT}.{ANY_INT} " + " ".join(f"cvt.sat.{types}" for types in _SATURATING.split()), UNARY),
    *cases("cvt.{s,u}{8,16}.{s32,u8} cvt.rzi.{s,u}{8,16}.f32", "u32 S"),  # a wider register is filled
    *cases(f"cvt.rn.{{f16,f32,f64}}.{ANY_INT} cvt.{{rz,rm,rp}}.{{f16,f32,f64}}.{WORD}", UNARY),
    *cases(f"cvt.rn.bf16.{INT} cvt.{{rz,rm,rp}}.bf16.{{s32,u64}} cvt.rn.{{ftz,sat}}.f32.s32", UNARY),
    *cases("cvt.rn.bf16.{s,u}8", "T byte"),
    *cases(f"cvt.rzi.{ANY_INT}.{{f16,f32,f64}} cvt.rzi.{INT}.bf16 cvt.{{rmi,rpi}}.ftz.{WORD}.f32", UNARY),
    *cases("cvt.{rni,rmi,rpi}.{u16,s32,u32,s64}.{f16,bf16,f32,f64} cvt.rni.sat.s32.f32", UNARY),
    *cases(f"cvt.{WHOLE}.{{s,u}}8.bf16", "byte S"),
]
FLOAT_CONVERSIONS = [
    *cases(f"cvt.{{f32,f64}}.{{f16,bf16}} cvt{FTZ}{SAT}.{{f64.f32,f32.f32,f32.f16}} cvt.ftz.f32.bf16", UNARY),
    *cases(f"cvt.{MODE}.{{f16,bf16}}.{{f32,f64}} cvt.{MODE}{FTZ}{SAT}.f32.f64 cvt.sat.{{f16.f16,f64.f64}}", UNARY),
    *cases(f"cvt.{{rn,rp}}.{{ftz,sat}}.f16.f32 cvt.rp.ftz.bf16.f32 cvt.{MODE}.{{f16.bf16,bf16.f16}}", UNARY),
    *cases(f"cvt{{,.{WHOLE}}}.{{f16.f16,bf16.bf16,f32.f32,f64.f64}} cvt.{WHOLE}.{{ftz,sat}}.f32.f32", UNARY),
    *cases("cvt.{rn,rz}{,.relu}{,.satfinite}.{f16,bf16}.f32", UNARY),
    *cases("cvt.{rn,rz}{,.relu}{,.satfinite}.{f16,bf16}x2.f32", BINARY),
    *cases("cvt.{rna,rna.satfinite,rn,rz,rn.relu,rz.relu}.tf32.f32", "f32 S"),
]
FLOAT8_CONVERSIONS = [
    *cases("cvt.rn.satfinite{,.relu}.{e4m3,e5m2}x2.f32", BINARY),
    *cases("cvt.rn.satfinite{,.relu}.{e4m3,e5m2}x2.f16x2 cvt.rn{,.relu}.f16x2.{e4m3,e5m2}x2", UNARY),
]
MOVES = [
    *cases(f"mov.{{pred,{BITS},{INT},f32,f64}}", UNARY),
    *cases("mov.b32", "T b16 b16", "$op d, {$a, $b};"),
    *cases("mov.b64", "T b16 b16", "$op d, {$a, $b, $b, $a};"),
    *cases("mov.b64", "b32 T", "$op {_, d}, $a;"),
    *cases("mov.b128", "b64 b64 b64", ".reg .b128 x; $op x, {$a, $b}; $op {z, d}, x;"),
    *cases(f"mov.v2.{{{BITS},{INT},f32,f64}}", BINARY, ".reg .v2 .$B x; .reg .$B y; $op x, {$a, $b}; $op {y, d}, x;"),
]

_SCALAR = "{{b,s,u}{8,16,32,64},f32,f64}"
_FILL = "st.#.v2.b64 [%#], {$a, $b};"


def in_spaces(spaces, mnemonics, signature, code):
    """Put each state space in place of `#`."""
    return [
        case for at in spaces.split() for case in cases(mnemonics.replace("#", at), signature, code.replace("#", at))
    ]


def atomics(spaces, mnemonics, sources="$b"):
    """Return cases for what `atom` leaves in memory, and for what it returns."""
    store, load = "st.#.$B [%#], $a;", "ld.#.$B d, [%#];"
    found = in_spaces(spaces, f"atom.{mnemonics}", TERNARY, f"{store} $op d, [%#], {sources}; {load}")
    return found + in_spaces("global", f"atom.{mnemonics}", TERNARY, f"{store} $op d, [%#], {sources};")


MEMORY = [
    *in_spaces("global", f"ld{{,.relaxed.gpu}}.#.{_SCALAR}", "T b64 b64", f"{_FILL} $op d, [%#+8];"),
    *in_spaces("global shared local", "ld.#.{s,u}{8,16,32}", "b64 b64 b64", f"{_FILL} $op d, [%#+4];"),
    *in_spaces("global shared", "ld.{volatile,acquire.cta}.#.b32", "T b64 b64", f"{_FILL} $op d, [%#];"),
    *in_spaces("global", "ld.#.{ca,cg,cs,lu,cv,L1::evict_last,L2::128B}.b32", "T b64 b64", f"{_FILL} $op d, [%#];"),
    *in_spaces("global shared local", "ld.#.v4.{s8,u16,b32}", "b32 b64 b64", f"{_FILL} $op {{t, _, d, u}}, [%#];"),
    *in_spaces(
        "global", f"st{{,.relaxed.gpu}}.#.{_SCALAR}", "b64 b64 b64 T", f"{_FILL} $op [%#], $c; ld.#.b64 d, [%#];"
    ),
    *in_spaces("global shared", "st.{volatile,release.sys}.#.b32", BINARY, "$op [%#], $b; ld.#.b32 d, [%#];"),
    *in_spaces("global shared local", "st.#.v4.b16", "b64 T T", "$op [%#], {$a, $b, $b, $a}; ld.#.b64 d, [%#];"),
    *cases(
        "{ld,ldu}.global.b128",
        "b64 b64",
        ".reg .b128 x; $op x, [%first+5056]; st.global.b128 [%global], x; ld.global.b64 d, [%global+8];",
    ),
    *cases(
        "st.global.b128",
        "b64 b64 b64",
        ".reg .b128 x; mov.b128 x, {$a, $b}; $op [%global], x; ld.global.b64 d, [%global+8];",
    ),
    *cases(f"ldu.global.{_SCALAR}", "T b64", "$op d, [%first+5056];"),
    *cases("ld.global.nc.{s8,b32,f64}", "T b64", "$op d, [%in];"),
    *cases("ld.const.{s8,u16,b32,f64}", "T b64", "$op d, [constants];"),
    *in_spaces("global shared local", "cvta.#.u64", BINARY, "$op z, %#; st.b64 [z], $a; ld.#.b64 d, [%#];"),
    *in_spaces("shared local", "cvta.to.#.u64", BINARY, f"{_FILL} cvta.#.u64 z, %#; $op z, z; ld.#.b64 d, [z+8];"),
    *cases("prefetch.global.{L1,L2} prefetchu.L1", "b32 b32", "$op [%global]; mov.b32 d, $a;"),
    *cases("fence.{sc,acq_rel}.{cta,gpu,sys} membar.{cta,gl,sys}", "b32 b32", "$op; mov.b32 d, $a;"),
]
_UPDATES = (
    f"{{{{and,or,xor}}.b{{32,64}},add.{{u32,s32,u64,f32,f64}},{{inc,dec}}.u32,{{min,max}}.{WORD},add.noftz.{HALF}}}"
)
_WIDE = ".reg .b128 x, y, w; mov.b128 x, {$a, $b}; mov.b128 y, {$b, $a}; mov.b128 w, {$c, $c}; " + _FILL
ATOMICS = [
    *atomics("global shared", f"#.{_UPDATES}"),
    *atomics("global shared", "#.exch.b{32,64}"),
    *atomics("global shared", f"#.cas.{BITS}", "$b, $c"),
    *atomics("global", "{relaxed.cta,acquire.gpu,release.sys,acq_rel.gpu}.#.add.u32"),
    *in_spaces("global", f"red.#.{_UPDATES}", BINARY, "st.#.$B [%#], $a; $op [%#], $b; ld.#.$B d, [%#];"),
    *in_spaces(
        "global shared", "atom.add.f32", BINARY, "cvta.#.u64 z, %#; st.b32 [z], $a; $op d, [z], $b; ld.b32 d, [z];"
    ),
    *cases(
        "red.global.add.{v2.f32,noftz.v2.f16x2}",
        BINARY,
        "st.global.v2.b32 [%global], {$b, $a}; $op [%global], {$a, $b}; ld.global.b32 d, [%global+4];",
    ),
    *in_spaces("global", "atom.#.exch.b128", "b64 b64 b64 b64", f"{_WIDE} $op x, [%#], y; mov.b128 {{z, d}}, x;"),
    *in_spaces("global", "atom.#.cas.b128", "b64 b64 b64 b64", f"{_WIDE} $op x, [%#], y, w; ld.#.b64 d, [%#+8];"),
]

_MEMBERS = "mov.u32 t, %lanemask_eq; and.b32 t, t, $b; setp.ne.b32 p, t, 0; mov.b32 d, 7;"  # p: the mask has this lane
_AS_WORD = "selp.b32 d, 1, 0, q;"
_SHUFFLE = "shfl.sync.{up,down,bfly,idx}.b32"
WARPS = [
    *with_constants(_SHUFFLE, "T T count", "0 31 0x1800 0x181f 0x100f 5", "$op d, $a, $b, #, -1;"),
    *with_constants(_SHUFFLE, "pred T count", "0 31 0x1800 0x181f", "$op t|d, $a, $b, #, -1;"),
    *cases("shfl.sync.idx.b32", "T T mask", f"{_MEMBERS} bfind.u32 u, $b; @p $op d, $a, u, 31, $b;"),
    *cases(
        "vote.sync.{all,any,uni}.pred",
        "b32 alike mask",
        f"{_MEMBERS} setp.ne.b32 q, $a, 0; @p $op q, q, $b; {_AS_WORD}",
    ),
    *cases("vote.sync.ballot.b32", "T alike mask", f"{_MEMBERS} setp.ne.b32 q, $a, 0; @p $op d, !q, $b;"),
    *cases("match.{any,all}.sync.b32", "T alike mask", f"{_MEMBERS} @p $op d, $a, $b;"),
    *cases("match.{any,all}.sync.b64", "b32 alike mask", f"{_MEMBERS} mov.b64 z, {{d, $a}}; @p $op d, z, $b;"),
    *cases("match.all.sync.b32", "T alike mask", f"{_MEMBERS} mov.pred q, 0; @p $op t|q, $a, $b; {_AS_WORD}"),
    *cases("redux.sync.{{add,min,max}.{s,u}32,{and,or,xor}.b32}", "T T mask", f"{_MEMBERS} @p $op d, $a, $b;"),
    *cases("bar.warp.sync", "b32 b32 mask", f"{_MEMBERS} @p $op $b;"),
    *cases("activemask.b32", "T T", "bar.warp.sync -1; $op d;"),
]
_EXCHANGE = "st.shared.b32 [%shared], $a; #; xor.b32 t, %thread, 97; mov.u64 z, tile; mad.wide.u32 z, t, 16, z;"
_EXCHANGE += " ld.shared.b32 d, [z]; bar.sync 0;"
_VOTERS = "setp.lt.u32 p, %row, 300;"  # all of two blocks, some of the third, none of the others
BARRIERS = [
    *cases("bar{,.cta}.sync barrier.sync{,.aligned}", "b32 b32", _EXCHANGE.replace("#", "$op 0")),
    *cases("{bar,barrier}.sync", "b32 b32", _EXCHANGE.replace("#", "$op 1, 128")),
    *cases(
        "{bar,barrier}.arrive",
        "b32 b32",
        "st.shared.b32 [%shared], $a; mov.b32 d, 0; setp.lt.u32 p, %thread, 64; @p bra CONSUME; $op 2, 128; bra DONE;"
        " CONSUME: barrier.sync.aligned 2, 128; ld.shared.b32 d, [%shared+1024]; DONE: bar.sync 0;",
    ),
    *cases("{bar,barrier}.red.{popc.u32,and.pred,or.pred}", "T b32", f"{_VOTERS} $op d, 0, p;"),
    *cases("{bar,barrier}.red.{popc.u32,and.pred,or.pred}", "T b32", f"{_VOTERS} $op d, 1, 128, !p;"),
]
_PASS = ".param .b32 x; .param .b32 y; .param .b32 r; st.param.b32 [x], $a; st.param.b32 [y], $b;"
CONTROL = [
    *cases("bra", "b32 b32 pred", "mov.b32 d, $a; @!$b $op SKIP; not.b32 d, d; SKIP:"),
    *cases(
        "brx.idx",
        "b32 b32",
        "and.b32 t, $a, 1; mov.b32 d, 5; WAYS: .branchtargets EVEN, ODD; $op t, WAYS; EVEN: add.s32 d, d, $a; ODD:",
    ),
    *cases("call{,.uni}", "b32 b32 b32", f"{_PASS} $op (r), subtract, (x, y); ld.param.b32 d, [r];"),
    *cases("trap", "b32 field", "setp.gt.u32 p, $a, 255; @p $op; mov.b32 d, $a;"),  # never taken
    *cases("ret", "b32 b32 pred", "@$b $op; mov.b32 d, $a;"),  # these two come last, as their threads end
    *cases("exit", "b32 b32 b32 pred", "@$c $op; mov.b32 d, $a;"),
]

_FAMILIES = {
    "integers": INTEGERS,
    "carries": CARRIES,
    "bitwise": BITWISE,
    "video": VIDEO,
    "floats": FLOATS,
    "halves": HALVES,
    "approximations": APPROXIMATIONS,
    "comparisons": COMPARISONS,
    "integer_conversions": INTEGER_CONVERSIONS,
    "float_conversions": FLOAT_CONVERSIONS,
    "float8_conversions": FLOAT8_CONVERSIONS,
    "moves": MOVES,
    "memory": MEMORY,
    "atomics": ATOMICS,
    "control": CONTROL,
    "warps": WARPS,
    "barriers": BARRIERS,
}
_GROUP_SIZE = 64  # compilers take more than proportionally longer over more

GROUPS = {
    f"{name}-{start // _GROUP_SIZE}": family[start : start + _GROUP_SIZE]
    for name, family in _FAMILIES.items()
    for start in range(0, len(family), _GROUP_SIZE)
}
"""The cases of each kernel."""
