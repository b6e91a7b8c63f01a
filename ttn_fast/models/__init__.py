"""The image networks and their losses, and the MODEL on disk."""
