"""Exporting a detector for serving."""

from detlib.export.calibration import calibrate
from detlib.export.exporter import FORMATS, export

__all__ = ["FORMATS", "calibrate", "export"]
