"""Errors, checks, seeding, threads, files and logs: nothing here knows about RL."""
