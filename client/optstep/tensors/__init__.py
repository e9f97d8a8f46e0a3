"""Tensor layouts, pytrees and buffers."""
