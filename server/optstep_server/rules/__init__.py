"""The arithmetic: each rule as a scalar function, and the compiled loops that apply them."""
