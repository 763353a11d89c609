"""Matrix arithmetic for kernels. At these sizes a call into BLAS costs more than the work."""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel


@kernel
def product(A: Array, B: Array) -> Array:
    """A times B; quickest when A is mostly zeros."""
    C = np.zeros((A.shape[0], B.shape[1]))
    for i in range(A.shape[0]):
        for k in range(A.shape[1]):
            if A[i, k] != 0:
                for j in range(B.shape[1]):
                    C[i, j] += A[i, k] * B[k, j]
    return C


@kernel
def turn_by(R: Array, x: float, y: float, z: float) -> None:
    """Replaces R with R Exp((x, y, z)), by Rodrigues' formula."""
    angle = math.sqrt(x * x + y * y + z * z) + 1e-30
    cosine, sinc, versine = math.cos(angle), math.sin(angle) / angle, 2 * (math.sin(angle / 2) / angle) ** 2
    for i in range(3):
        a, b, c = R[i, 0], R[i, 1], R[i, 2]
        along = versine * (a * x + b * y + c * z)
        R[i, 0] = cosine * a + sinc * (b * z - c * y) + along * x
        R[i, 1] = cosine * b + sinc * (c * x - a * z) + along * y
        R[i, 2] = cosine * c + sinc * (a * y - b * x) + along * z
