"""Improved dense trajectories with Fisher vectors (Wang and Schmid, 2013)."""
