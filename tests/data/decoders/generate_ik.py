"""Print expected_ik.txt: what ik_llama.cpp decodes from a fixed stream of random rows.

usage: generate_ik.py LIBGGML > expected_ik.txt

Sizes and values come from ik_llama.cpp's library. Five types need more than a call of its
`dequantize_row` function, and each has a function here that says why.
"""

import ctypes
import re
import sys

import numpy as np
from generate import VALUES, random_bytes, report
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

WIDTH = 1024
ROWS = VALUES // WIDTH
TYPES = (
    "iq2_k iq3_k iq4_k iq5_k iq6_k iq2_ks iq2_kl iq3_ks iq4_kss iq4_ks iq5_ks "
    "iq1_kt iq2_kt iq3_kt iq4_kt q6_0 q8_KV iq1_bn iq2_bn "
    "iq2_k_r4 iq3_k_r4 iq4_k_r4 iq5_k_r4 iq4_ks_r4 iq5_ks_r4 "
    "q2_k_r4 q3_k_r4 q4_k_r4 q5_k_r4 q6_k_r4 q8_k_r8 "
    "iq1_s_r4 iq1_m_r4 iq2_xxs_r4 iq2_xs_r4 iq2_s_r4 iq3_xxs_r4 iq3_s_r4 iq4_nl_r4 iq4_xs_r8 "
    "q4_0_r8 q5_0_r4 q6_0_r4 q8_0_r8 q8_KV_r8 mxfp4_r8 iq2_bn_r4 bf16_r16"
)


class InitParams(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("buffer", ctypes.c_void_p),
        ("no_alloc", ctypes.c_bool),
    )


def dequantize(library: ctypes.CDLL, name: str, rows: Bytes) -> Floats:
    """Decode an array of shape (ROWS, bytes per row), one group of rows at a time."""
    suffix = re.search(r"_r(\d+)$", name)
    groups = ROWS // int(suffix[1]) if suffix else ROWS
    out = np.zeros((groups, VALUES // groups), np.float32)
    for stored, values in zip(rows.reshape(groups, -1), out, strict=True):
        pointer = ctypes.c_void_p(values.ctypes.data)
        decode = library[f"dequantize_row_{name}"]
        decode(stored.tobytes(), pointer, ctypes.c_int64(values.size))
    return out


def iq6_k(library: ctypes.CDLL, name: str, rows: Bytes) -> Floats:
    """The function follows a cubic curve. Rounded, that gives the levels that products use."""
    blocks = rows.reshape(-1, 212).copy()
    units = blocks[:, :2].copy().view("<f2").astype(np.float32)
    scales = units * blocks[:, 4:20].view(np.int8)
    blocks[:, :2] = np.ones(1, "<f2").view(np.uint8)
    blocks[:, 4:20] = 1
    levels = np.round(dequantize(library, name, blocks))
    return scales.reshape(-1, 1) * levels.reshape(-1, 16)


def bitnet(library: ctypes.CDLL, name: str, rows: Bytes) -> Floats:
    """The function knows nothing of the row's factor, which products use."""
    unit_type = np.dtype("<f2" if name == "iq1_bn" else "<f4")
    units = rows[:, : unit_type.itemsize].copy().view(unit_type).astype(np.float32)
    return units * dequantize(library, name, rows[:, unit_type.itemsize :])


def mxfp4_r8(library: ctypes.CDLL, _name: str, rows: Bytes) -> Floats:
    """The function runs past the end of its buffers, so the blocks go through MXFP4's."""
    blocks = rows.reshape(ROWS // 8, -1, 136)
    exponents = blocks[..., :8, None]
    words = blocks[..., 8:].reshape(ROWS // 8, -1, 4, 8, 4)
    codes = words.swapaxes(2, 3).reshape(ROWS // 8, -1, 8, 16)
    plain = np.concatenate([exponents, codes], axis=3).swapaxes(1, 2)
    return dequantize(library, "mxfp4", plain)


def bf16_r16(_library: ctypes.CDLL, _name: str, rows: Bytes) -> Floats:
    """There is no function. Sixteen rows take turns with two values each."""
    pairs = rows.view("<u2").reshape(ROWS // 16, -1, 16, 2).swapaxes(1, 2)
    return (pairs.astype("<u4") << 16).view("<f4")


def main(path: str) -> None:
    np.seterr(all="ignore")
    library = ctypes.CDLL(path)
    # This fills its table of f16 values.
    library.ggml_init(InitParams(0, None, True))
    library.ggml_type_name.restype = ctypes.c_char_p
    ids = {library.ggml_type_name(number): number for number in range(400)}
    special = {
        "iq6_k": iq6_k,
        "iq1_bn": bitnet,
        "iq2_bn": bitnet,
        "mxfp4_r8": mxfp4_r8,
        "bf16_r16": bf16_r16,
    }
    for name in TYPES.split():
        row_bytes = library.ggml_row_size(ids[name.encode()], ctypes.c_int64(WIDTH))
        rows = np.frombuffer(random_bytes(ROWS * row_bytes), np.uint8).reshape(ROWS, -1)
        report(name, special.get(name, dequantize)(library, name, rows).flatten())


if __name__ == "__main__":
    main(sys.argv[1])
