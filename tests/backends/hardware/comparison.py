"""Compares results with the hardware's, and keeps those for a machine that has no GPU."""

import io
import lzma
import math
import zlib

import numpy as np

from backends.hardware.values import FRACTION_BITS, column, decoded, width

_SMALLEST = {"f16": 2.0**-24, "bf16": 2.0**-133, "f32": 2.0**-149, "f64": 2.0**-1074}


def _documented_error(case, kind, inputs, size, ulp):
    """Return the PTX manual's bound for an approximate instruction whose result is as large as `size`."""
    x = np.abs(inputs[0])
    match case.mnemonic.split(".")[0], kind:
        case "sin" | "cos", _:
            return np.select([x <= math.tau, x <= 50 * math.tau], [2**-20.5, 2**-14.7], math.inf)
        case "lg2", _:
            return 2**-22 * np.maximum(size, 1)
        case "div" | "ex2", "f32":
            return 2 * ulp
        case "ex2", _:
            return size * {"f16": 2**-9.9, "bf16": 2**-7}[kind]
        case "tanh", _:
            return {"f32": size * 2**-11, "f16": 2**-10.987, "bf16": 2**-8}[kind]
        case _, "f64" if "ftz" in case.mnemonic:  # no bound is given: the last place of the word that they compute
            return ulp * 2**32
        case "rcp", _:
            return ulp
        case "sqrt", _:
            return size * 2**-23
    return size * 2**-22.9  # rsqrt


def _lanes(bits, kind):
    return [decoded(lane, kind.removesuffix("x2")) for lane in (bits, bits >> 16)[: 1 + kind.endswith("x2")]]


@np.errstate(all="ignore")
def wrong_rows(case, actual, expected, *, emulated):
    """Any NaN stands for a NaN. An `emulated` approximation may be off by the documented error and its own rounding."""
    kind = case.result.removesuffix("x2")
    if kind not in FRACTION_BITS:
        return np.flatnonzero(actual != expected)
    wrong = np.zeros(len(actual), bool)
    for lane, (ours, theirs) in enumerate(zip(_lanes(actual, case.result), _lanes(expected, case.result), strict=True)):
        agrees = (ours.view(np.uint64) == theirs.view(np.uint64)) | np.isnan(ours) & np.isnan(theirs)
        if emulated and {"approx", "full"} & set(case.mnemonic.split(".")):
            inputs = [_lanes(column(of, position), of)[lane] for position, of in enumerate(case.operands)]
            if "ftz" in case.mnemonic:  # a zero may have been just short of the least normal number
                least = np.where(ours != theirs, _SMALLEST[kind] * 2 ** FRACTION_BITS[kind], 0)
                ours, theirs = (np.copysign(np.maximum(np.abs(each), least), each) for each in (ours, theirs))
                agrees |= (least > 0) & (ours == theirs)
            ulp = np.maximum(
                np.ldexp(1.0, np.frexp(theirs)[1] - 1 - FRACTION_BITS[kind]) * (theirs != 0), _SMALLEST[kind]
            )
            bound = _documented_error(case, kind, inputs, np.abs(theirs), ulp)
            is_close = (np.abs(ours - theirs) <= bound + ulp) & np.isfinite(ours - theirs) & (ours != theirs)
            agrees |= np.isfinite(inputs).all(axis=0) & (is_close | np.isinf(bound) & np.isfinite(ulp * theirs))
        wrong |= ~agrees
    return np.flatnonzero(wrong)


def mismatches(device, group, actual, expected, *, emulated=False):
    """Return a paragraph for each case that differs, with a few of its rows."""
    found = []
    for case, ours, theirs in zip(group, actual, expected, strict=True):
        if len(rows := wrong_rows(case, ours, theirs, emulated=emulated)):
            lines = [f"{device}: {case} differs in {len(rows)} rows"]
            for row in rows[:: -(-len(rows) // 4)]:
                operands = (f"{column(of, at)[row]:0{width(of) // 4}x}" for at, of in enumerate(case.operands))
                lines.append(f"  row {row}: {' '.join(operands)} gives {ours[row]:x}, not {theirs[row]:x}")
            found.append("\n".join(lines))
    return found


def key(case):
    """Name a case with its operands, so that results are never compared with those of others."""
    return f"{case} {zlib.crc32(b''.join(column(of, at).tobytes() for at, of in enumerate(case.operands))):x}"


def save(path, group, results):
    packed = io.BytesIO()
    np.savez(packed, keys=np.array([key(case).encode() for case in group]), results=results)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(packed.getvalue(), preset=3))


def load(folder):
    """Return all the results in a folder, by `key`."""
    results = {}
    for path in folder.glob("*.npz.xz"):
        saved = np.load(io.BytesIO(lzma.decompress(path.read_bytes())))
        results.update(zip(map(bytes.decode, saved["keys"]), saved["results"], strict=True))
    return results
