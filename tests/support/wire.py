"""The protocol as a client in another language uses it: generated messages, and no other optstep code."""

import math
import queue

import ml_dtypes  # noqa: F401  # It registers the dtype name "bfloat16" with NumPy.
import numpy as np

from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.tensor_pb2 import Dtype, Tensor, Tensors

KINDS = {field.message_type: field.name for field in pb.ExchangeRequest.DESCRIPTOR.oneofs_by_name["request"].fields}


def encode_tensor(name, array, **fields):
    dtype = Dtype.Value(f"DTYPE_{array.dtype.name.upper()}")
    return Tensor(name=name, dtype=dtype, shape=array.shape, data=array.tobytes(), **fields)


def get_dtype(message):
    return np.dtype(Dtype.Name(message.dtype).removeprefix("DTYPE_").lower())


def decode_array(message):
    return np.frombuffer(message.data, get_dtype(message)).reshape(message.shape)


def get_tensors(message):
    return [each for field, tensors in message.ListFields() if field.number <= 4 for each in tensors]


def call_unary(stub, request):
    return getattr(stub, request.DESCRIPTOR.name.removesuffix("Request"))(request, timeout=60)


def build_request_header(request):
    """Return a call's first message on the stream, and the tensor bytes that follow it."""
    message = pb.ExchangeRequest(**{KINDS[request.DESCRIPTOR]: request})
    tensors = get_tensors(getattr(message, KINDS[request.DESCRIPTOR]))
    data = b"".join(each.data for each in tensors)
    for each in tensors:
        each.ClearField("data")
    return message, data


class Stream:
    """One Exchange stream. `starts` counts the times that a reply has begun."""

    def __init__(self, stub):
        self._requests = queue.SimpleQueue()
        self.responses = stub.Exchange(iter(self._requests.get, None), timeout=120)
        self.reply_start_count = 0
        self._tensors, self._data = Tensors(), b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.responses.cancel()
        self.end()

    def end(self):
        self._requests.put(None)

    def send(self, message):
        self._requests.put(pb.ExchangeRequest(chunk=message) if isinstance(message, bytes) else message)

    def begin(self, request, cuts=()):
        """Send a request with its bytes up to the first offset in `cuts`. Return the other chunks."""
        message, data = build_request_header(request)
        offsets = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
        message.chunk, *chunks = map(data.__getitem__, map(slice, offsets, offsets[1:], strict=False))
        self.send(message)
        return chunks

    def read(self):
        """Read one message. If it is the last, return the response that a unary call would give."""
        message = next(self.responses)
        if message.HasField("tensors"):
            self.reply_start_count, self._tensors, self._data = self.reply_start_count + 1, message.tensors, b""
        self._data += message.chunk
        if not (kind := message.WhichOneof("done")):
            return None
        for each in get_tensors(self._tensors):
            size = math.prod(each.shape) * get_dtype(each).itemsize
            each.data, self._data = self._data[:size], self._data[size:]
        assert not self._data
        response = getattr(message, kind)
        response.MergeFromString(self._tensors.SerializeToString())
        self._tensors = Tensors()
        return response

    def finish(self, chunks=()):
        for chunk in chunks:
            self.send(chunk)
        while (response := self.read()) is None:
            pass
        return response

    def call(self, request, cuts=()):
        return self.finish(self.begin(request, cuts))
