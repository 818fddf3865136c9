"""How the library talks to envs: many copies at a time. No torch here."""
