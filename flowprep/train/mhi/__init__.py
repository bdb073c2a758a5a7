"""The motion history baseline (Bobick and Davis, 2001). docs/mhi.md describes it."""
