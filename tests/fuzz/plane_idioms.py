"""Idioms on a plane, and with arrays in structs. `idioms.py` draws them."""

import itertools

from fuzz.idiom_parts import Launch, Struct

_XY = "int x = ID, y = blockIdx.y * blockDim.y + threadIdx.y;"


def _on_a_plane(draw, kernel, width, height, *arguments):
    block = draw.choice(((32, 4), (16, 16), (128, 1), (8, 8)))
    return Launch(kernel, (-(-width // block[0]), -(-height // block[1])), block, arguments)


def edges(draw):
    """Fills, edge kernels that meet in the corners, a stencil and a copy, outside any loop."""
    width, height, depth = draw.randint(20, 300), draw.randint(20, 90), draw.pick("edge's depth", (1, 1, 2))
    values = {"constant": "s", "neighbour": "a[INNER]", "opposite": "a[OPPOSITE]", "update": "MIX(a[OWN]) + s"}
    kernels = []
    for name, length, across, at in (("rows", "w", "h", "(k) * w + i"), ("columns", "h", "w", "i * w + (k)")):
        value = draw.pick("edge's value", values)
        places = {"OWN": "AT(own)", "INNER": "AT(side ? last - d : d)", "OPPOSITE": "AT(side ? d : last - d)"}
        for word, place in places.items():
            value = value.replace(word, place)
        first = draw.pick("corners", {"shared": 0, "left out": depth})
        kernels.append(f"""#define AT(k) {at}
        KERNEL {name}(T* a, T s, int w, int h) {{
            const int i = ID + {first}, d = {depth}, last = {across} - 1;
            if (i < {length} - {first}) for (int side = 0; side < 2; side++) for (int k = 0; k < d; k++) {{
                int own = side ? last - k : k;
                a[AT(own)] = {value};
            }}
        }}\n#undef AT""")
    kernels.append(f"""
    KERNEL fill(T* a, T s, int w, int h) {{ {_XY} if (x < w && y < h) a[y * w + x] = s + x; }}
    KERNEL copy(const T* a, T* b, int w, int h) {{ {_XY} if (x < w && y < h) b[y * w + x] = a[y * w + x]; }}
    KERNEL star(const T* a, T* b, int w, int h) {{
        {_XY} int at = y * w + x;
        if (x > 0 && y > 0 && x < w - 1 && y < h - 1) b[at] = MIX(a[at - 1]) + 3 * a[at + 1] + a[at - w] - a[at + w];
    }}""")

    def launch(kernel):
        source, target = draw.sample("xty", 2)
        if kernel in ("rows", "columns"):
            arguments = draw.choice("xxxt"), draw.randrange(99), width, height
            return Launch(kernel, -(-max(width, height) // 64), 64, arguments)
        return _on_a_plane(draw, kernel, width, height, source, 7 if kernel == "fill" else target, width, height)

    others = [draw.pick("beside edges", ("fill", "copy", "star", "rows")) for _ in range(draw.randint(0, 2))]
    launches = list(map(launch, draw.sample(names := ["rows", "columns", *others], len(names))))
    return "\n".join(kernels), dict.fromkeys("xty", width * height), launches, draw.choice(((), ("t",)))


def padded_plane(draw):
    """A map on a plane with a border, before a sum that takes its array as flat."""
    width, height, border = draw.randint(60, 300), draw.randint(20, 70), draw.pick("border", (0, 1, 1, 3))
    pitch = width + 2 * border + draw.pick("padding", (0, 0, 5))
    n, each = pitch * (height + 2 * border), draw.choice((2, 4, 8))
    element = draw.pick("sum's reads", {"striped": "k * 128 + threadIdx.x", "blocked": f"threadIdx.x * {each} + k"})
    source = f"""
    KERNEL square(const T* a, T* b, int w, int h) {{
        {_XY} int at = (y + {border}) * {pitch} + x + {border};
        if (x < w && y < h) b[at] = MIX(a[at]);
    }}
    KERNEL sum(const T* a, T* sums, int n) {{
        T v = 0;
        for (int k = 0; k < {each}; k++) {{
            int i = blockIdx.x * {128 * each} + {element};
            if (i < n) v = 3 * v + a[i];
        }}
        for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
        if (threadIdx.x % 32 == 0) sums[ID / 32] = v;
    }}"""
    shift, target = draw.rarely("sum's hazard", (0, "sums"), {"shift": (1, "sums"), "sums in the input": (0, "x")})
    middle, blocks = "t" if target == "x" else draw.choice("ttx"), -(-n // (128 * each))
    launches = [
        _on_a_plane(draw, "square", width, height, "x", middle, width, height),
        Launch("sum", blocks, 128, ((middle, shift), target, n)),
    ]
    return source, dict.fromkeys("xt", n + 1) | {"sums": 4 * blocks}, launches, draw.choice(((), ("t",)))


def functors(draw):
    """Maps whose arrays come in structs, as Thrust and Kokkos pass them."""
    n, index = draw.randint(300, 9000), draw.pick("view's index", ("int", "long long", "size_t"))
    members, view = draw.pick(
        "view",
        {
            "pointer": ("T* data;", lambda array: (array,)),
            "size first": ("int size; T* data;", lambda array: (n, array)),
            "between numbers": ("char tag; T* data; size_t size;", lambda array: (1, array, n)),
        },
    )
    loop = draw.pick(
        "driver",
        {
            "guard": f"{index} i = ID; if (i < n) f(i);",
            "grid stride": f"for ({index} i = ID; i < n; i += gridDim.x * blockDim.x) f(i);",
            "lambda": f"auto each = [=]({index} i) {{ if (i < n) f(i); }}; each(ID);",
        },
    )
    source = f"""struct View {{ {members} __device__ T& operator()({index} i) const {{ return data[i]; }} }};
    struct Update {{
        View from, to; T s;
        __device__ void operator()({index} i) const {{ to(i) += MIX(from(i)) + s; }}
    }};
    KERNEL run(const {draw.choice(("", "__grid_constant__"))} Update f, {index} n) {{ {loop} }}"""
    launches, arrays = [], ["x", *(draw.choice("xtty") for _ in range(draw.randint(2, 4)))]
    for step, (read, written) in enumerate(itertools.pairwise(arrays)):
        shift = draw.rarely("view's hazard", 0, {"shift": 1}, 0.15) if read != written else 0
        blocks = -(-n // 128) if "for" not in loop else draw.randint(2, 9)
        functor = Struct([Struct(view((read, shift))), Struct(view(written)), step])
        launches.append(Launch("run", blocks, 128, (functor, n)))
    return source, dict.fromkeys("xty", n + 1), launches, draw.choice(((), ("t",)))
