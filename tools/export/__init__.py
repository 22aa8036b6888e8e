"""The sources that firmware needs: model arrays, an operator resolver and a golden self-test."""

from microtwin.tools.export.firmware import export_firmware

__all__ = ["export_firmware"]
