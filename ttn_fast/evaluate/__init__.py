"""How good a MODEL is."""
