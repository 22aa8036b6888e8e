"""The pytest plugin for golden files."""
