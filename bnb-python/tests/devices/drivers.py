"""The stand-in drivers, called as PyTorch would call the real ones.

Both run a stream's work only when that stream is waited on.
"""

import ctypes
import os
from contextlib import contextmanager
from ctypes import byref, c_bool, c_int, c_size_t, c_void_p


class _Driver:
    def __init__(self, library):
        self.library = ctypes.CDLL(library)

    def call(self, name, *args):
        status = getattr(self.library, name)(*args)
        assert status == 0, f"{name} gave {status}"

    def make(self, name, *args):
        result = c_void_p()
        self.call(name, byref(result), *args)
        return result.value

    def ask(self, name, result, *args):
        function = getattr(self.library, name)
        function.restype = result
        return function(*args)


_COUNTERS = ("retains", "resources", "pending", "launches", "waits")


class _Counters(ctypes.Structure):
    _fields_ = [(name, c_size_t) for name in _COUNTERS]


class _Usage(ctypes.Structure):
    _fields_ = [("managed", c_bool), *((n, c_size_t) for n in ("prefetched", "bytes", "sectors"))]


class Cuda(_Driver):
    dlpack_type = 2

    def __init__(self):
        super().__init__("libcuda.so")
        self.call("cuInit", 0)
        self.contexts = [self.make("cuDevicePrimaryCtxRetain", index) for index in (0, 1)]

    @contextmanager
    def on(self, index):
        self.call("cuCtxPushCurrent_v2", c_void_p(self.contexts[index]))
        yield
        assert self.make("cuCtxPopCurrent_v2") == self.contexts[index]

    def current(self):
        context = self.make("cuCtxGetCurrent")
        return context and self.contexts.index(context)

    def new_stream(self):
        return self.make("cuStreamCreate", 1)

    def allocate(self, size):
        return self.make("cuMemAlloc_v2", c_size_t(size))

    def copy(self, target, source, size, stream, to_device):
        name = "cuMemcpyHtoDAsync_v2" if to_device else "cuMemcpyDtoHAsync_v2"
        self.call(name, c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))

    def wait(self, stream):
        self.call("cuStreamSynchronize", c_void_p(stream))

    def _count(self, name):
        both = (self.ask("stand_in_counters", _Counters, c_size_t(index)) for index in (0, 1))
        return sum(getattr(counters, name) for counters in both)

    def waits(self):
        return self._count("waits")

    def launches(self):
        return self._count("launches") + self._count("pending")

    def allocations(self):
        return self._count("resources")

    def prefetched(self, tensors):
        """The bytes prefetched so far. The stand-in prefetches nothing but managed memory."""
        places = [(c_size_t(one.get_device()), c_size_t(one.data_ptr())) for one in tensors]
        return sum(self.ask("stand_in_usage", _Usage, *place).prefetched for place in places)


class Rocm(_Driver):
    dlpack_type = 10

    def __init__(self):
        # PyTorch's wheels bring a HIP of their own, which is not the one in ROCM_PATH.
        super().__init__(os.environ["BUNDLED_HIP"])

    @contextmanager
    def on(self, index):
        before = self.current()
        self.call("hipSetDevice", index)
        yield
        assert self.current() == index
        self.call("hipSetDevice", before)

    def current(self):
        index = c_int()
        self.call("hipGetDevice", byref(index))
        return index.value

    def new_stream(self):
        return self.make("hipStreamCreateWithFlags", 1)

    def allocate(self, size):
        return self.make("hipMalloc", c_size_t(size))

    def copy(self, target, source, size, stream, to_device):
        places = (c_void_p(target), c_void_p(source), c_size_t(size))
        self.call("hipMemcpyAsync", *places, 1 if to_device else 2, c_void_p(stream))

    def wait(self, stream):
        self.call("hipStreamSynchronize", c_void_p(stream))

    def _calls(self, *names):
        return sum(self.ask("standInCalls", c_size_t, name.encode()) for name in names)

    def waits(self):
        waits = (f"hip{what}Synchronize" for what in ("Stream", "Device", "Event"))
        return self._calls(*waits, "hipFree")

    def launches(self):
        return self._calls("hipModuleLaunchKernel")

    def allocations(self):
        return self.ask("standInAllocations", c_size_t)

    def prefetched(self, _tensors):
        return self.ask("standInPrefetchedBytes", c_size_t)


class Host:
    """The memory of a device that our kernels do not know."""

    def __init__(self):
        self.blocks = []

    @contextmanager
    def on(self, _index):
        yield

    def new_stream(self):
        return 0

    def allocate(self, size):
        self.blocks.append(ctypes.create_string_buffer(b"\xff" * size))
        return ctypes.addressof(self.blocks[-1])

    def copy(self, target, source, size, _stream, to_device):
        ctypes.memmove(target, source, size)

    def wait(self, _stream):
        pass
