"""How the CPU's TV-L1 kernels lay out a level.

The state is one flat array, row by row. A row is a run of cells, and a cell holds one vector of each plane. Each row
ends in a spare cell, and row -1 is all zeros, which is the boundary condition.
"""

import numpy as np

from flowprep.devices.cpu.jit import jit
from flowprep.devices.cpu.native import LANES

U, V, PUX, PUY, PVX, PVY, GX, GY, RHO, INVERSE, CELL = range(0, 11 * LANES, LANES)  # offsets within a cell
TINY = 1e-20  # keeps divisors above zero, and squares out of the slow denormal range


@jit
def aligned_floats(count: int) -> np.ndarray:
    """Uninitialised, and starting on a cache line, so that no vector lies on two."""
    memory = np.empty(count + 16, np.float32)
    return memory[(64 - np.intp(memory.ctypes.data) % 64) // 4 :]
