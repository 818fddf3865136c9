"""Who holds the tasks and their samples: this process, or Ray actors. Only this room uses Ray."""
