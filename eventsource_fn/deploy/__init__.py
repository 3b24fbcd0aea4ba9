"""Generate a deployment, build its artifact, and check or play a SAM template."""
