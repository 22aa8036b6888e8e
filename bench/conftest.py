"""Benchmarks print tables of ratios, each measured beside its peer in the same run."""

import os

import pytest

# One thread for NumPy, as for the peers. This must precede its import.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

_TABLES = []


@pytest.fixture(scope="session")
def report():
    """report(title, headers, rows) prints a Markdown table after the run."""
    return lambda title, headers, rows: _TABLES.append((title, headers, list(rows)))


def pytest_terminal_summary(terminalreporter):
    for title, headers, rows in _TABLES:
        terminalreporter.section(title)
        for row in (headers, ["---"] * len(headers), *rows):
            terminalreporter.line("| " + " | ".join(map(str, row)) + " |")
