"""The optstep server. Run it with `optstep serve`."""
