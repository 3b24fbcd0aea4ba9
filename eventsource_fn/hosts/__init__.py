"""Where an app runs: in a worker, in a function, or in the caller's own process."""
