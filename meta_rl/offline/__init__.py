"""Offline LOOP: learn a model, an actor and a critic from a dataset, then plan with them."""
