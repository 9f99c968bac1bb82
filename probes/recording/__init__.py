"""Samples on disk: gzipped JSON lines, each holding what changed. See docs/formats.md."""

from spilltop.probes.recording.format import RecordingError
from spilltop.probes.recording.reader import is_recording, read_recording
from spilltop.probes.recording.recorder import Recorder
from spilltop.probes.recording.rewind import RewindBuffer

__all__ = ["Recorder", "RecordingError", "RewindBuffer", "is_recording", "read_recording"]
