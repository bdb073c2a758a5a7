"""The store: a folder of settings, annotations and HDF5 shards. docs/format.md describes it."""

from flowprep.store.annotations import Annotations, Sample, Span
from flowprep.store.keys import RGB_STACK, StackKey
from flowprep.store.reader import Store, Video, open_store
from flowprep.store.records import Failure
from flowprep.store.stacks import FlowStack, FrameStack, OcclusionStack

__all__ = [
    "RGB_STACK",
    "Annotations",
    "Failure",
    "FlowStack",
    "FrameStack",
    "OcclusionStack",
    "Sample",
    "Span",
    "StackKey",
    "Store",
    "Video",
    "open_store",
]
