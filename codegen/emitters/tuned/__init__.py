"""Faster emitters for the layers that take most of the time. Each leaves the rest to the next."""

from microtwin.codegen.emitters.tuned import helium, portable
