"""Who holds the tasks and their samples: this process, or Ray actors. Nothing else uses Ray."""
