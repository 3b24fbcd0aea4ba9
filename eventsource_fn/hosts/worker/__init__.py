"""An app as a long-running process."""
