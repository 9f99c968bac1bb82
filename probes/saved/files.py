"""Tells which kind of saved file it is given, and reads that."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from spilltop.probes.logs.lines import unwrap
from spilltop.probes.readings.sample import Sample
from spilltop.probes.saved import query_gpu
from spilltop.probes.saved.dmon import dmon_samples, table
from spilltop.probes.saved.log import log_samples
from spilltop.probes.saved.prefix import unwrapping_like
from spilltop.probes.saved.recording import is_recording, read_recording
from spilltop.probes.saved.text import Progress, SavedFileError, Text, open_text

_NOT_ACCEPTED = (
    "found nothing to replay; FILE can be a spilltop recording, the log of llama-server, Ollama, "
    "ik_llama.cpp, LM Studio or KoboldCpp with a load or a request in it, or the output of "
    "`nvidia-smi dmon` or `nvidia-smi --query-gpu` with its header"
)
_SERVER_LINE = re.compile(r"\| task -?\d+ \||buffer size =|eval time +=| id_task=|CtxLimit:")
_Reader = Callable[[Text], Iterator[Sample]]


def read_saved(
    path: Path, *, full: bool = False, on_progress: Progress | None = None
) -> Iterator[Sample]:
    """At least one Sample, or else a RecordingError or a SavedFileError."""
    if is_recording(path):
        yield from read_recording(path)
        return
    with open_text(path, full=full, on_progress=on_progress) as text:
        samples = _reader_for(text)(text)
        if (first := next(samples, None)) is None:
            raise SavedFileError(_NOT_ACCEPTED)
        yield first
        yield from samples


def _reader_for(text: Text) -> _Reader:
    """A report may hold several kinds. The first counts."""
    for line in text.opening():
        if _SERVER_LINE.search(line):
            break
        if reader := _table_reader(line):
            return reader
        if reader := _table_reader("".join(unwrap(line.rstrip("\n"))[1])):
            text.unwrap = unwrapping_like(line)
            return reader
    return log_samples


def _table_reader(header: str) -> _Reader | None:
    if query_gpu.is_header(header):
        return query_gpu.query_gpu_samples
    return dmon_samples if table.is_header(header) else None
