"""With this folder on PYTHONPATH, GPUs are emulated, and have the troubles that TROUBLES names, as in "3:busy 5:full".

A busy GPU does not open, a full one has no memory, and a tight one too little for frames of 256x256. A flaky one passes
its check, and then reports an error on every video. Every GPU does that on a video called poison.mkv.
"""

import os
from types import SimpleNamespace

from flowprep.devices.cuda import runtime
from flowprep.pipeline import engine
from tests.emulator import EmulatedRuntime

__version__ = "14.1.0"
TROUBLE = dict(each.split(":") for each in os.environ["TROUBLES"].split()).get(os.environ["CUDA_VISIBLE_DEVICES"])
MEMORY_BYTES = {"full": 0, "tight": 2 << 20}.get(TROUBLE, 1 << 30)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, name):
        super().__init__(name)
        self.status = status


def get_device():
    if TROUBLE == "busy":
        raise CUDARuntimeError(46, "cudaErrorDevicesUnavailable")
    return 0


def consume(self, clip, chunks, consume=engine._Engine.consume):
    if TROUBLE == "flaky" or clip.job.source.key == "poison.mkv":
        raise CUDARuntimeError(700, "cudaErrorIllegalAddress")
    consume(self, clip, chunks)


cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=get_device), set_allocator=lambda allocator: None)
emulated = EmulatedRuntime(memory_bytes=MEMORY_BYTES)
runtime._runtime_of = lambda index: emulated
engine._Engine.consume = consume
