"""The errors that flowprep raises on purpose. Anything else is a bug."""


class FlowprepError(ValueError):
    """Something the user can put right. The command line prints the message and exits with 2."""


class NotStoredError(FlowprepError, KeyError):
    """The store does not hold the video or stack that was asked for."""

    __str__ = ValueError.__str__  # KeyError would quote the message


class DamagedStoreError(FlowprepError):
    """A shard cannot be read back."""


class RunAbortedError(FlowprepError):
    """A run that had started cannot go on. What it stored stays stored. The command line exits with 1."""


class FaultyGpuError(RunAbortedError):
    """A GPU got a known answer wrong. A worker adds where it is, so that the run can go on without it."""

    card: str = ""  # its name, number and host
    worker: str = ""  # its Dask address
    gpu: str | None = None  # its CUDA_VISIBLE_DEVICES, if flowprep started it


class NoGpuLeftError(RunAbortedError):
    """Every GPU has been dropped."""

    def __init__(self, last_fault: str = "every GPU of this node failed flowprep's check") -> None:
        super().__init__(f"{last_fault}. No GPU is left; try another card or driver, or --device cpu")


class VideoError(FlowprepError):
    """One video cannot be processed. A run records it and goes on."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(stage, reason)
        self.stage, self.reason = stage, reason

    def __str__(self) -> str:
        return self.reason
