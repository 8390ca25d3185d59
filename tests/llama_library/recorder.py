"""The mean squares of the inputs of the weights in a graph of ggml."""

import ctypes
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

GGML = ctypes.CDLL(
    str(next((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.*")))
)
GGML.ggml_op_name.restype = ctypes.c_char_p


class Tensor(ctypes.Structure):
    """The start of `ggml_tensor`."""


Tensor._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(Tensor) * 10),
    ("view_src", ctypes.c_void_p),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]


def values(tensor: Tensor, kind: type) -> Any:
    """View the first three axes of a tensor of 32-bit numbers, the slowest first."""
    shape, strides = tensor.ne[2::-1], tensor.nb[2::-1]
    size = 4 + sum(
        (length - 1) * stride for length, stride in zip(shape, strides, strict=True)
    )
    return np.ndarray(
        shape, kind, (ctypes.c_char * size).from_address(tensor.data), strides=strides
    )


class Recorder:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}
        self.counts: dict[str, Any] = {}

    def observe(self, address: int, only_asks: bool, _: int) -> bool:
        product = Tensor.from_address(address)
        operation = GGML.ggml_op_name(product.op)
        if operation not in (b"MUL_MAT", b"MUL_MAT_ID"):
            return not only_asks
        weight = product.src[0].contents
        name = weight.name.decode()
        is_wanted = name.startswith("blk.") or name in (
            "output.weight",
            "token_embd.weight",
        )
        if only_asks or not is_wanted:
            return is_wanted or not only_asks

        squares = values(product.src[1].contents, np.float32).astype(np.float64) ** 2
        sums = self.sums.setdefault(name, np.zeros((weight.ne[2], weight.ne[0])))
        counts = self.counts.setdefault(name, np.zeros((weight.ne[2], 1)))
        if operation == b"MUL_MAT_ID":
            matrices = values(product.src[2].contents, np.int32)[0]
        else:
            matrices = np.broadcast_to(
                np.arange(len(squares))[:, None] % weight.ne[2], squares.shape[:2]
            )
        np.add.at(sums, matrices, squares)
        np.add.at(counts, matrices, 1)
        return True

    def entries(self) -> dict[str, list[float]]:
        """An expert without tokens gets ones, as in the quantizer."""
        means = {
            name: sums / np.maximum(self.counts[name], 1) + (self.counts[name] == 0)
            for name, sums in self.sums.items()
        }
        return {name: each.ravel().tolist() for name, each in means.items()}
