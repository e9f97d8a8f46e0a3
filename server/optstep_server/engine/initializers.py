"""Random initialization of a parameter from a seed."""

import numpy as np

from optstep.errors import InvalidArgument, quote
from optstep.tensors.layout import FLOATS, Array
from optstep.tensors.types import Initializer, Normal, Uniform
from optstep_server.system.parallel import parallel_for

# Each block has its own generator, so the values do not depend on the number of threads or shards.
_BLOCK_ELEMENTS = 2**14


def initialize_tensor(name: str, weights: Array, initializer: Initializer) -> None:
    """Fill the flat array `weights` from `initializer`, with values rounded to the parameter's dtype."""
    skip, dtype = initializer.skip, np.dtype(initializer.dtype)
    assert dtype in FLOATS

    def fill_range(begin: int, end: int) -> bool:
        is_finite = True
        for block in range(begin // _BLOCK_ELEMENTS, -(-end // _BLOCK_ELEMENTS)):
            first, last = max(block * _BLOCK_ELEMENTS, begin), min((block + 1) * _BLOCK_ELEMENTS, end)
            with np.errstate(all="ignore"):
                values = _generate_block(initializer, block, last - block * _BLOCK_ELEMENTS)[
                    first - block * _BLOCK_ELEMENTS :
                ].astype(dtype)
            weights[first - skip : last - skip] = values
            is_finite &= bool(np.isfinite(values).all())
        return is_finite

    if not all(parallel_for(fill_range, skip, skip + len(weights))):
        raise InvalidArgument(f"the initializer of {quote(name)} gives values too large for {dtype}", "NOT_FINITE")


def _generate_block(initializer: Initializer, block: int, count: int) -> Array:
    generator = np.random.Generator(np.random.SFC64([block, initializer.seed]))
    if isinstance(initializer, Normal):
        return initializer.mean + initializer.std * (
            generator.standard_normal(count) if initializer.std else np.zeros(count)
        )
    assert isinstance(initializer, Uniform)
    return initializer.low + (initializer.high - initializer.low) * generator.random(count)
