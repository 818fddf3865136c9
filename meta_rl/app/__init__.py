"""Configs, run folders and the command line: the library put together for you."""
