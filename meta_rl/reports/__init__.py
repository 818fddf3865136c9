"""Tables, curves and videos of finished runs."""
