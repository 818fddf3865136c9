"""An iteration's tasks are split into shards, and a pool of workers shares those out."""
