"""Flags that are written in YAML files."""
