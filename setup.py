"""Package mapping only; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# Installed inside ttn_fast, because a top-level `kernels` would shadow Hugging Face's package.
MAPPED = {"ttn_fast.kernels": "kernels", "ttn_fast.csrc": "csrc"}

setup(packages=[*find_packages(include=["ttn_fast*"]), *MAPPED], package_dir=MAPPED)
