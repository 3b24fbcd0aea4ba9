"""Tasks, threads and clocks. Nothing here knows of events."""
