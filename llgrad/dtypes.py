"""The element types of tensors. Each is a NumPy dtype."""

from llgrad.ir import dtype as _dtype

__all__ = [
    "bfloat16",
    "bool",
    "cdouble",
    "cfloat",
    "complex64",
    "complex128",
    "double",
    "float",
    "float16",
    "float32",
    "float64",
    "half",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "long",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

bool = _dtype.BOOL
int8, int16, int32, int64 = _dtype.INT8, _dtype.INT16, _dtype.INT32, _dtype.INT64
uint8, uint16, uint32, uint64 = _dtype.UINT8, _dtype.UINT16, _dtype.UINT32, _dtype.UINT64
float16, float32, float64 = _dtype.FLOAT16, _dtype.FLOAT32, _dtype.FLOAT64
cfloat, cdouble = complex64, complex128 = _dtype.COMPLEX64, _dtype.COMPLEX128
half, float, double, int, long = float16, float32, float64, int32, int64
bfloat16: _dtype.DType


def __getattr__(name: str) -> _dtype.DType:
    if name == "bfloat16":
        return _dtype.bfloat16()
    raise AttributeError(f"llgrad.dtypes has no dtype {name!r}")
