"""Estimates of a state's value: linear ones, and a neural critic."""

from meta_rl.support.moved import released_names

__getattr__ = released_names(__name__)
