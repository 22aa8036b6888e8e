"""Damaged files: seeded mutations for every test run, and coverage-guided fuzzing."""
