"""`ttn profile`: what limits training on this machine, and what to change."""
