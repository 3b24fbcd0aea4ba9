"""Derive a deployment, or a description, from an app. Each target has a `files(project, root)`."""

import importlib
from pathlib import Path

from ...app.errors import ConfigurationError
from ..project import URL_SCHEMES, Project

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
    for name, url in project.settings.environment.items():
        if name in URL_SCHEMES and url.partition("://")[0] not in URL_SCHEMES[name]:
            schemes = ", ".join(f"{scheme}://" for scheme in URL_SCHEMES[name])
            raise ConfigurationError(f"{name} must start with one of {schemes}")
    module = importlib.import_module(f"{__name__}.{TARGETS[target]}")
    files: dict[str, str] = module.files(project, root)
    return files
