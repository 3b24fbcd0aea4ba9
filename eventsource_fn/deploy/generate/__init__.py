"""Derive a deployment, or a description, from an app. Each target has a `files(project, root)`."""

import importlib
from pathlib import Path

from ..project import Project

TARGETS = {
    "sam": "sam",
    "terraform-aws": "terraform_aws",
    "terraform-gcp": "gcp",
    "azure": "azure",
    "kubernetes": "kubernetes",
    "asyncapi": "asyncapi",
    "mermaid": "mermaid",
}


def generate(project: Project, root: Path, target: str) -> dict[str, str]:
    """Each file's text, by its usual name."""
    module = importlib.import_module(f"{__name__}.{TARGETS[target]}")
    files: dict[str, str] = module.files(project, root)
    return files
