"""Mechanisms that several operator families share."""
