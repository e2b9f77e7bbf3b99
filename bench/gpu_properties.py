"""Writes GPU 0's properties, in the JSON that cuDNN's DeviceProperties::deserialize reads.

python bench/gpu_properties.py path/to/libcudnn.so.9 FILE

With that file, cuDNN can build graphs for this GPU on a host that has none.
"""

import argparse
import ctypes
from pathlib import Path

# From cudnn_graph.h.
DEVICEPROP_DESCRIPTOR = 38
DEVICE_ID, JSON_REPRESENTATION = 2700, 2702
TYPE_INT32, TYPE_CHAR = 23, 24


def properties(cudnn: ctypes.CDLL) -> bytes:
    def call(name: str, *arguments: object) -> None:
        if status := getattr(cudnn, name)(*arguments):
            message = ctypes.create_string_buffer(1024)
            cudnn.cudnnGetLastErrorString(message, ctypes.c_size_t(len(message)))
            raise SystemExit(f"{name} gives status {status}: {message.value.decode()}")

    descriptor, size = ctypes.c_void_p(), ctypes.c_int64()
    call("cudnnBackendCreateDescriptor", DEVICEPROP_DESCRIPTOR, ctypes.byref(descriptor))
    device = (ctypes.c_int64(1), ctypes.byref(ctypes.c_int32(0)))
    call("cudnnBackendSetAttribute", descriptor, DEVICE_ID, TYPE_INT32, *device)
    call("cudnnBackendFinalize", descriptor)
    attribute = ("cudnnBackendGetAttribute", descriptor, JSON_REPRESENTATION, TYPE_CHAR)
    call(*attribute, ctypes.c_int64(0), ctypes.byref(size), None)
    text = ctypes.create_string_buffer(size.value + 1)
    call(*attribute, ctypes.c_int64(size.value), ctypes.byref(size), text)
    return text.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cudnn", type=Path)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    # This part has the descriptors. Left to itself, cuDNN could take another release's.
    graph = options.cudnn.with_name(options.cudnn.name.replace("libcudnn", "libcudnn_graph"))
    if graph.exists():
        ctypes.CDLL(str(graph))
    options.file.write_bytes(properties(ctypes.CDLL(str(options.cudnn))) + b"\n")


if __name__ == "__main__":
    main()
