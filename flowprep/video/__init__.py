"""Finding videos, and turning them into upright frames of the right size and rate."""
