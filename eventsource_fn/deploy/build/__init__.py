"""What `build` packs: the project, this package and, for Lambda, their dependencies."""
