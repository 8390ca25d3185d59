"""Print expected.txt: what other programs decode from a fixed stream of random blocks.

usage: generate.py LIBGGML_BASE > expected.txt

The `gguf` package decodes every type but q1_0, q2_0 and f8_e4m3, which go through llama.cpp's libggml-base.
"""

import ctypes
import hashlib
import sys

import gguf
import numpy as np
from numpy.typing import NDArray

VALUES = 1 << 18
FROM_PACKAGE = (
    "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq1_s iq1_m "
    "iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4"
)
FROM_LIBRARY = {"q1_0": (128, 18), "q2_0": (64, 18), "f8_e4m3": (1, 1)}


def random_bytes(length: int) -> bytes:
    parts = (hashlib.sha256(n.to_bytes(4, "little")) for n in range(length // 32))
    return b"".join(part.digest() for part in parts)


def report(name: str, values: NDArray[np.float32]) -> None:
    # Every NaN hashes alike, and so do both zeros.
    bits = np.where(np.isnan(values), np.uint32(0x7FC00000), (values + 0).view("<u4"))
    print(name, hashlib.sha256(bits.tobytes()).hexdigest(), *values[:4])


def main(library: str) -> None:
    np.seterr(all="ignore")
    for name in FROM_PACKAGE.split():
        kind = gguf.GGMLQuantizationType[name.upper()]
        block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        data = np.frombuffer(random_bytes(VALUES // block_len * block_bytes), np.uint8)
        report(name, gguf.dequantize(data, kind))
    for name, (block_len, block_bytes) in FROM_LIBRARY.items():
        out = (ctypes.c_float * VALUES)()
        decode = ctypes.CDLL(library)[f"dequantize_row_{name}"]
        blocks = random_bytes(VALUES // block_len * block_bytes)
        decode(blocks, out, ctypes.c_int64(VALUES))
        report(name, np.frombuffer(bytes(out), np.float32))


if __name__ == "__main__":
    main(sys.argv[1])
