"""An algorithm is three choices: an inner loss, an outer loss and a step rule."""
