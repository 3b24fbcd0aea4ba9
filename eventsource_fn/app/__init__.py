"""What users write against: events, handlers, the context and errors. No I/O."""
