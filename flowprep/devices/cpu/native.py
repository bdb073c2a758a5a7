"""Vectors as wide as the CPU's registers. `lanes.py` has the operations on them.

A kernel that uses these must give the same bits at every width, since a cluster's nodes may differ.
"""

from flowprep.devices.cpu import lanes
from flowprep.devices.hardware import vector_lanes

LANES = vector_lanes()

splat = lanes.make_splat(LANES)
lane_numbers = lanes.make_lane_numbers(LANES)
load = lanes.make_load(LANES)
load_within = lanes.make_load_within(LANES)
load_columns = lanes.make_load_columns(LANES)
