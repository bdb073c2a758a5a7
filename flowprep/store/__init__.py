"""The store: a folder of settings, annotations and HDF5 shards. docs/format.md describes it."""

from flowprep.store.annotations import Annotations, Sample, Span
from flowprep.store.reader import Store, Video, open_store
from flowprep.store.records import RGB_STACK, Failure, StackKey
from flowprep.store.stacks import FlowStack, FrameStack

__all__ = [
    "RGB_STACK",
    "Annotations",
    "Failure",
    "FlowStack",
    "FrameStack",
    "Sample",
    "Span",
    "StackKey",
    "Store",
    "Video",
    "open_store",
]
