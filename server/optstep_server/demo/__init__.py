"""A demonstration of momentum on an ill-conditioned quadratic."""
