"""What a program calls to publish events, and to recover dead letters."""
