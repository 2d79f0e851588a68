"""How much healthy work varies, in per cent, as `benchmarks/trace_noise.py` measures it.

The source is the two traces of ByteDance's StragglerAnalysis, without the slowed rank.
"""

import numpy as np

from flopledger.simulator.arrays import Floats

QUANTILES = (0, 0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999, 1)
_TABLE_SIZE = 2**14


class Spread:
    """A distribution of log factors, given at each of QUANTILES."""

    def __init__(self, *percents: float) -> None:
        shares = (np.arange(_TABLE_SIZE) + 0.5) / _TABLE_SIZE
        self._logs = np.interp(shares, QUANTILES, percents) / 100

    def factors(self, chance: np.random.Generator, shape: tuple[int, ...], scale: float) -> Floats:
        return np.exp(self._logs[chance.integers(_TABLE_SIZE, size=shape)] * scale)


# Of a whole step; of a GPU, for good; of one replica's microbatch; of a GPU in one step.
STEP = Spread(-5.54, -5.52, -5.35, -1.85, 0.06, 0.32, 0.85, 1.15, 1.56, 1.77, 1.79)
GPU = Spread(-0.50, -0.50, -0.48, -0.36, -0.20, -0.07, 0.27, 0.34, 0.47, 0.50, 0.50)
BATCH = Spread(-5.65, -4.66, -3.91, -2.43, -1.15, 0.06, 1.18, 2.33, 3.41, 3.86, 4.40)
GPU_STEP = Spread(-1.39, -0.93, -0.79, -0.29, -0.10, 0.00, 0.10, 0.23, 1.00, 1.68, 1.85)
# Of one forward or backward pass; of one collective's transfer.
KERNEL = Spread(-4.23, -2.22, -1.67, -0.80, -0.39, 0.00, 0.39, 0.78, 1.66, 2.68, 14.63)
TRANSFER = Spread(-11.18, -10.97, -8.17, -1.82, -0.32, 0.00, 0.53, 1.33, 3.53, 18.76, 19.46)
