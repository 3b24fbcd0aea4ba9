"""Shims: a platform's payload in, the platform's answer out."""
