"""Configs, building a run from one, run folders and sweeps."""
