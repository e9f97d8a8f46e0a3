"""Tensor storage and updates, with no asyncio and no files."""
