"""Devices, logging, threads and files."""
