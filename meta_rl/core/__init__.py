"""Maths, data types and small helpers. Nothing here imports the rest of the library."""
