"""The commands, and what they show in the terminal."""
