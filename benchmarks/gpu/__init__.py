"""`make gpu-report`: the GPU's tests and every GPU figure, in one JSON file."""
