"""What those who measure motion figures and those who read them agree on."""

FIGURES = 10  # of a field; docs/format.md lists them
STILL_PX = 0.1  # the mean length of the vectors in a still scene, which come from noise, is below this
