"""ggml's tensor types and llama.cpp's file types, by number. A test holds them to the `gguf` package's."""

from typing import NamedTuple


class TensorType(NamedTuple):
    name: str
    block: int
    block_bytes: int

    def bytes_of(self, count: int) -> int:
        return count // self.block * self.block_bytes


_SIZES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 24: ("I8", 1, 1),
    25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8), 29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}  # fmt: skip
TENSOR_TYPES = {number: TensorType(*size) for number, size in _SIZES.items()}
BY_NAME = {kind.name: kind for kind in TENSOR_TYPES.values()}
# Rows that a type's blocks do not divide get this type instead.
FALLBACKS = {
    "IQ4_XS": "IQ4_NL",
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}

FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0",
    37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0",
}  # fmt: skip

# The GGUF types that need no importance matrix, each with the most bits per weight it can come to.
QUANTS = {
    "F16": 16.1, "Q8_0": 8.6, "Q6_K": 8.6, "Q5_K_M": 7.5, "Q5_K_S": 7, "Q5_1": 7, "Q5_0": 6.5, "Q4_K_M": 7,
    "Q4_K_S": 6.5, "Q4_1": 6.5, "Q4_0": 6, "IQ4_NL": 6, "IQ4_XS": 6, "Q3_K_L": 6.5, "Q3_K_M": 6, "Q3_K_S": 6,
    "Q2_K": 6,
}  # fmt: skip
