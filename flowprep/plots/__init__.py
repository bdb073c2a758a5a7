"""Pictures of flow and of training results."""
