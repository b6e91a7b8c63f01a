"""Reading a .caffemodel: Caffe's `NetParameter` message, in today's form (`layer`) or 2014's (`layers`)."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ttn_fast.errors import InputError

_MOST_BYTES = 2**31 - 1  # protobuf's limit, and so Caffe's
_HDF5 = b"\x89HDF"

# The part of caffe.proto that says what a CaffeNet computes: message → field → (number, type). Every field is declared
# repeated, which reads a single value too. Packed floats are declared as bytes, which NumPy takes as they are.
_SCHEMA: dict[str, dict[str, tuple[int, str]]] = {
    "Net": {"layer": (100, "Layer"), "layers": (2, "V1Layer")},
    "Layer": {
        "name": (1, "bytes"), "type": (2, "bytes"), "blobs": (7, "Blob"), "Convolution": (106, "Convolution"),
        "InnerProduct": (117, "InnerProduct"), "LRN": (118, "LRN"), "Pooling": (121, "Pooling"), "ReLU": (123, "ReLU"),
    },
    "V1Layer": {
        "name": (4, "bytes"), "type": (5, "int32"), "blobs": (6, "Blob"), "Convolution": (10, "Convolution"),
        "InnerProduct": (17, "InnerProduct"), "LRN": (18, "LRN"), "Pooling": (19, "Pooling"), "ReLU": (30, "ReLU"),
        "v0": (1, "bytes"),
    },
    "Blob": {
        "num": (1, "int32"), "channels": (2, "int32"), "height": (3, "int32"), "width": (4, "int32"),
        "data": (5, "bytes"), "shape": (7, "Shape"), "double_data": (8, "bytes"),
    },
    "Shape": {"dim": (1, "int64")},
    "Convolution": {
        "pad": (3, "uint32"), "group": (5, "uint32"), "stride": (6, "uint32"), "pad_h": (9, "uint32"),
        "pad_w": (10, "uint32"), "stride_h": (13, "uint32"), "stride_w": (14, "uint32"), "dilation": (18, "uint32"),
    },
    "InnerProduct": {"transpose": (6, "bool")},
    "LRN": {
        "local_size": (1, "uint32"), "alpha": (2, "float"), "beta": (3, "float"), "norm_region": (4, "int32"),
        "k": (5, "float"),
    },
    "Pooling": {
        "pool": (1, "int32"), "kernel_size": (2, "uint32"), "stride": (3, "uint32"), "pad": (4, "uint32"),
        "kernel_size_h": (5, "uint32"), "kernel_size_w": (6, "uint32"), "stride_h": (7, "uint32"),
        "stride_w": (8, "uint32"), "pad_h": (9, "uint32"), "pad_w": (10, "uint32"),
    },
    "ReLU": {"negative_slope": (1, "float")},
}  # fmt: skip
_V1_TYPES = {4: "Convolution", 6: "Dropout", 8: "Flatten", 14: "InnerProduct", 15: "LRN", 17: "Pooling", 18: "ReLU"}
_V1_TYPES |= {22: "Split"}


class Layer(NamedTuple):
    name: str
    type: str
    options: dict[str, set[float]] | None  # those that the file gives; `pad` also holds `pad_h` and `pad_w`
    blobs: list[np.ndarray]


def read_layers(path: Path) -> list[Layer]:
    def refusal(cause: str) -> InputError:
        return InputError(f"{path} is not a .caffemodel that can be read: {cause}.")

    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise refusal("it is not a file of under 2 GiB")
    content, net = path.read_bytes(), _net_message()()
    if content.startswith(_HDF5):
        raise refusal("it is an HDF5 snapshot. Save it from Caffe with `net.save`")
    try:
        net.ParseFromString(content)
        if any(layer.v0 for layer in net.layers):
            raise refusal("it has Caffe's first format. Convert it with Caffe's upgrade_net_proto_binary")
        layers = [_layer(layer) for layer in (*net.layers, *net.layer)]
    except (message.DecodeError, _BadBlob):
        raise refusal("it is cut off, damaged or another kind of file. Download it again") from None
    if not any(layer.blobs for layer in layers):
        raise refusal("it holds no weights. Give the .caffemodel itself, not a .prototxt or .solverstate")
    return layers


class _BadBlob(Exception):
    pass


def _layer(stored: Any) -> Layer:
    kind, name = (stored.type or [b""])[-1], (stored.name or [b""])[-1].decode(errors="replace")
    kind = kind.decode(errors="replace") if isinstance(kind, bytes) else _V1_TYPES.get(kind, f"type {kind}")
    given = getattr(stored, kind) if kind in ("Convolution", "InnerProduct", "LRN", "Pooling", "ReLU") else ()
    options: dict[str, set[float]] = {}
    for field, values in (field for part in given for field in part.ListFields()):
        options.setdefault(field.name.removesuffix("_h").removesuffix("_w"), set()).update(values)
    return Layer(name, kind, options if given else None, list(map(_array, stored.blobs)))


def _array(blob: Any) -> np.ndarray:
    shape = [*blob.num, *blob.channels, *blob.height, *blob.width] or [n for part in blob.shape for n in part.dim]
    data, dtype = (b"".join(blob.double_data), "<f8") if blob.double_data else (b"".join(blob.data), "<f4")
    if len(shape) > 32 or min(shape, default=1) < 1 or len(data) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise _BadBlob
    return np.frombuffer(data, dtype).astype(np.float32).reshape(shape)


@functools.cache
def _net_message() -> Any:
    file, field = descriptor_pb2.FileDescriptorProto(name="caffe.proto"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        declared = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            typed = {"type_name": f".{kind}"} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            declared.field.add(name=field_name, number=number, label=field.LABEL_REPEATED, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
