"""Read a SAM template, its functions and their triggers, for `check` and for the play."""
