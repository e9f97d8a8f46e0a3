"""Safetensors files: exports, snapshots and other libraries' models."""
