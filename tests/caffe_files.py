"""Writes a CaffeNet as Caffe saves it, byte by byte, so that the reader's schema is not checked against itself."""

import struct

import numpy as np

_POOL, _LRN = {"kernel_size": 3, "stride": 2}, {"local_size": 5, "alpha": 1e-4, "beta": 0.75}
# type → its number in V1, its options' name, their field in V1 and today, and each option's field
_TYPES = {
    "Convolution": (4, "convolution", 10, 106, {"num_output": 1, "pad": 3, "kernel_size": 4, "group": 5, "stride": 6}),
    "InnerProduct": (14, "inner_product", 17, 117, {"num_output": 1}),
    "LRN": (15, "lrn", 18, 118, {"local_size": 1, "alpha": 2, "beta": 3}),
    "Pooling": (17, "pooling", 19, 121, {"pool": 1, "kernel_size": 2, "stride": 3}),
    "ReLU": (18, "relu", 30, 123, {"negative_slope": 1}),
    "Dropout": (6, "dropout", 12, 108, {"dropout_ratio": 1}),
    "Sigmoid": (19, "sigmoid", 38, 124, {}),
}


def caffenet(channels=(8, 12, 16, 16, 12), hidden=24, outputs=5, last="fc8"):
    """name → (type, options, blobs). The weights keep activations large enough for LRN to matter."""
    random, layers, inputs = np.random.default_rng(0), {}, 3

    def blobs(*shape):
        scale = np.float32(np.sqrt(2 / np.prod(shape[1:])) * (0.02 if shape[0] == outputs else 1))
        return [scale * random.standard_normal(shape, np.float32), random.standard_normal(shape[0], np.float32)]

    for n, width, size, group in zip(range(1, 6), channels, (11, 5, 3, 3, 3), (1, 2, 1, 2, 2), strict=True):
        options = {"num_output": width, "kernel_size": size} | ({"stride": 4} if n == 1 else {"pad": size // 2})
        options |= {"group": 2} if group == 2 else {}
        layers[f"conv{n}"] = "Convolution", options, blobs(width, inputs // group, size, size)
        layers[f"relu{n}"], inputs = ("ReLU", {}, []), width
        layers |= {f"pool{n}": ("Pooling", dict(_POOL), [])} if n in (1, 2, 5) else {}
        layers |= {f"norm{n}": ("LRN", dict(_LRN), [])} if n in (1, 2) else {}
    for n, width in ((6, 36 * inputs), (7, hidden)):
        layers[f"fc{n}"] = "InnerProduct", {"num_output": hidden}, blobs(hidden, width)
        layers |= {f"relu{n}": ("ReLU", {}, []), f"drop{n}": ("Dropout", {"dropout_ratio": 0.5}, [])}
    return layers | {
        last: ("InnerProduct", {"num_output": outputs}, blobs(outputs, hidden)),
        "prob": ("Sigmoid", {}, []),
    }


def prototxt(layers):
    lines, bottom = ['input: "data" input_dim: [1, 3, 227, 227]'], "data"
    for name, (kind, options, _) in layers.items():
        given = " ".join(f"{key}: {value}" for key, value in options.items())
        given = f"{_TYPES[kind][1]}_param {{ {given} }}" if given else ""
        lines.append(f'layer {{ name: "{name}" type: "{kind}" bottom: "{bottom}" top: "{name}" {given} }}')
        bottom = name
    return "\n".join(lines)


def caffemodel(layers, v1=False, four_axes=False, double=False):
    parts = [field(1, b"CaffeNet"), field(2, field(4, b"data") + field(5, 5)) if v1 else field(100, field(1, b"data"))]
    for name, (kind, options, blobs) in layers.items():
        number, _, v1_field, todays_field, fields = _TYPES[kind]
        layer = field(4, name.encode()) + field(5, number) if v1 else field(1, name.encode()) + field(2, kind.encode())
        layer += b"".join(field(6 if v1 else 7, _blob(blob, four_axes, double)) for blob in blobs)
        given = b"".join(field(fields[key], value) for key, value in options.items())
        parts.append(
            field(2 if v1 else 100, layer + (field(v1_field if v1 else todays_field, given) if given else b""))
        )
    return b"".join(parts)


def field(number, value):
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


def _blob(array, four_axes, double):
    data = field(8, array.astype("<f8").tobytes()) if double else field(5, array.tobytes())
    if four_axes:
        return b"".join(map(field, (1, 2, 3, 4), (1, 1, 1, *array.shape)[-4:])) + data
    return data + field(7, field(1, b"".join(map(_varint, array.shape))))


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
