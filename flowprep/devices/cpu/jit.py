"""The one place for Numba's settings."""

from numba import njit

# No blanket fast-math: results must not depend on how a loop was vectorised.
jit = njit(cache=True, nogil=True, error_model="numpy")
inline = njit(inline="always", error_model="numpy")
