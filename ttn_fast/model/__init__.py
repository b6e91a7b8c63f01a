"""The network, and the saved MODEL."""
