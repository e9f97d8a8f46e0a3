"""Workloads: the tensor shapes and values that the benchmarks use."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
type Shape = tuple[int, ...]


def _build_convolution_shapes(inputs: int, outputs: int, size: int) -> list[Shape]:
    """Return the shapes of a convolution kernel, and of the following batch norm's scale and shift."""
    return [(outputs, inputs, size, size), (outputs,), (outputs,)]


def _build_linear_shapes(inputs: int, outputs: int) -> list[Shape]:
    return [(inputs, outputs), (outputs,)]


def _build_resnet18_shapes() -> list[Shape]:
    shapes = _build_convolution_shapes(3, 64, 7)
    for input_width, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        shapes += _build_convolution_shapes(input_width, width, 3) + _build_convolution_shapes(width, width, 3)
        if input_width != width:
            shapes += _build_convolution_shapes(input_width, width, 1)
        shapes += 2 * _build_convolution_shapes(width, width, 3)
    return [*shapes, (1000, 512), (1000,)]


def _build_transformer_shapes(vocabulary_size: int, context_length: int, width: int, layer_count: int) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    attention = norm + _build_linear_shapes(width, 3 * width) + _build_linear_shapes(width, width)
    feed_forward = norm + _build_linear_shapes(width, 4 * width) + _build_linear_shapes(4 * width, width)
    return [(vocabulary_size, width), (context_length, width), *(attention + feed_forward) * layer_count, *norm]


SHAPES: dict[str, list[Shape]] = {
    "tiny": [(1000,)],
    "mlp": _build_linear_shapes(784, 256) + _build_linear_shapes(256, 256) + _build_linear_shapes(256, 10),
    "many": [(16, 16)] * 2000,
    "resnet18": _build_resnet18_shapes(),
    "gpt2": _build_transformer_shapes(50257, 1024, 768, 12),
    "lora": [(8, 1024), (1024, 8)] * 192,
    "deep": [(768, 768)] * 6,
    "odd": [(), (1237, 4099), (), (3,), (5_003_011,), (), (2203, 2281), (1,)],
    # For the wide suite: sizes that were not used in tuning, and are not multiples of a chunk or a cache line.
    "small": _build_linear_shapes(37, 53) + _build_linear_shapes(53, 41) + _build_linear_shapes(41, 3),
    "large": _build_transformer_shapes(3001, 77, 150, 5),
    "tenfold": _build_transformer_shapes(30011, 770, 150, 50),
}
STANDARD = ("tiny", "mlp", "many", "resnet18", "gpt2")
EXTRA = ("lora", "odd")  # Hundreds of 32 KB tensors, and a few odd-sized 20 MB ones among scalars.

# Values repeat with a prime period, so a chunk at a wrong offset is detected and any element is computable alone.
_PERIOD = 65_521
_NOISE = np.random.default_rng(0).standard_normal(_PERIOD, dtype=np.float32)


def generate_values(seed: int, indices: Array) -> Array:
    """Return the elements at `indices` of the flattened, concatenated tensors for `seed`."""
    return _NOISE[(indices + 7919 * seed) % _PERIOD]


@dataclass(frozen=True)
class Job:
    """The operation that a target repeats: a step of `rule`, with default options and constant gradients."""

    workload: str
    rule: str = "Momentum"
    worker_count: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    # Set by the harness.
    name: str = ""
    rank: int = 0

    @property
    def shapes(self) -> list[Shape]:
        return SHAPES[self.workload]

    @property
    def offsets(self) -> Array:
        """The element offset of each tensor, followed by the total element count."""
        return np.cumsum([0, *map(math.prod, self.shapes)])

    @property
    def nbytes(self) -> int:
        return 4 * int(self.offsets[-1])

    def create_parameters(self) -> list[Array]:
        return self._create_tensors(0)

    def create_gradients(self) -> list[Array]:
        return self._create_tensors(1 + self.rank)

    def _create_tensors(self, seed: int) -> list[Array]:
        tensors = []
        for shape, offset in zip(self.shapes, self.offsets, strict=False):
            period = generate_values(seed, offset + np.arange(min(math.prod(shape), _PERIOD)))
            tensors.append(np.resize(period, shape))
        return tensors
