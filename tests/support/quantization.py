"""The block formats, written from tensor.proto alone. It shares no code with the product."""

import numpy as np

MAX_LEVELS = {"int8": 127, "int4": 7}
INT4 = {"upload": "int4", "download": "int4"}
SHAPE = (67, 101)  # Large enough to be quantized. Its last block is partial.


def compute_levels(values, encoding):
    """Return each block's scale and levels."""
    flat = np.asarray(values, np.float32).ravel()
    blocks = np.pad(flat, (0, -flat.size % 128)).reshape(-1, 128)
    exact_scales = (abs(blocks).max(axis=1, keepdims=True) / np.float32(MAX_LEVELS[encoding])).astype(float)
    # A bfloat16 has 8 significant bits, and its smallest step is 2**-133.
    steps = 2.0 ** np.maximum(np.frexp(exact_scales)[1] - 8, -133)
    scales = (np.ceil(exact_scales / steps) * steps).astype(np.float32)
    return scales, np.rint(blocks / np.where(scales == 0, np.float32(1), scales)).astype(int)


def quantize(values, encoding):
    """Return the float32 values that the receiver decodes."""
    scales, levels = compute_levels(values, encoding)
    return (scales * levels).astype(np.float32).ravel()[: np.size(values)].reshape(np.shape(values))


def encode_blocks(values, encoding):
    scales, levels = compute_levels(values, encoding)
    payload = levels % 256 if encoding == "int8" else (levels[:, ::2] + 8) + 16 * (levels[:, 1::2] + 8)
    return np.hstack([scales.view(np.uint8)[:, 2:], payload.astype(np.uint8)])


def decode_blocks(blocks, shape):
    scales = np.pad(blocks[:, :2], ((0, 0), (2, 0))).view(np.float32)
    payload = blocks[:, 2:].astype(int)
    if payload.shape[1] == 128:
        levels = (payload + 128) % 256 - 128
    else:
        levels = np.stack([payload % 16, payload // 16], axis=2).reshape(-1, 128) - 8
    return (scales * levels).astype(np.float32).ravel()[: np.prod(shape)].reshape(shape)


def generate_arrays(*counts, shape=SHAPE):
    return np.random.default_rng(0).standard_normal((*counts, *shape), np.float32)


def sum_sent_gradients(gradients, encoding="int4"):
    """Return the weights after SGD(1) from zero, with error feedback."""
    weights = residual = np.zeros_like(gradients[0])
    for gradient in gradients:
        sent = quantize(gradient + residual, encoding)
        weights, residual = weights - sent, gradient + residual - sent
    return weights
