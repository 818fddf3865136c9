"""Recorded experience: one reader for D4RL files and Minari folders, and a recorder."""
