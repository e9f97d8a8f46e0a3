"""Everything that depends on the internals of numba and llvmlite."""
