"""Long recordings in, timed detections out."""

from microtwin.tools.stream.report import Event, OperatingPoint, StreamedRecording, StreamReport
from microtwin.tools.stream.streaming import stream_recordings

__all__ = ["Event", "OperatingPoint", "StreamReport", "StreamedRecording", "stream_recordings"]
