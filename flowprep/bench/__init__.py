"""Measuring this machine's throughput, stage by stage."""
