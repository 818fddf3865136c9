"""Ray: shards and whole runs on other machines. No other part imports it."""
