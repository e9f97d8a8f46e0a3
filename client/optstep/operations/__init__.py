"""Each API call, as a generator that does no I/O."""
