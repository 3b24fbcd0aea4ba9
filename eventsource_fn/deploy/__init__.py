"""Read SAM templates: check them, and play their SQS mapping."""
