"""What llama-server logs about each request."""

import re

from msgspec.structs import replace

from spilltop.probes.logs.lines import DECIMAL, to_float
from spilltop.probes.readings.log import LoggedRequest

MOST_REQUESTS = 512
"""Remembered at once. Each slot has one in flight."""

_COUNT = r"(\d{1,9})\b"
_SLOT = re.compile(rf"slot +\S+: id +{_COUNT} \| task {_COUNT} \| *(.*)")
_PROMPT = re.compile(rf"new prompt, .*(?:n_prompt_tokens|task\.n_tokens) = {_COUNT}")
# Logged before each batch. The "progress" line of old builds counts a batch that has yet to run.
_POSITION = re.compile(rf"(?:kv cache rm|(?:cached )?n_tokens = \d+, memory_seq_rm) \[{_COUNT}")
_PROGRESS = re.compile(
    rf"prompt processing, n_tokens = +{_COUNT}, progress = ({DECIMAL}), t = +({DECIMAL}) s"
)
_TIMING = re.compile(rf"(prompt )?eval time = +({DECIMAL}) ms / +{_COUNT} tokens")
_RELEASE = re.compile(rf"stop processing: (?:n_past|n_tokens) = {_COUNT}, truncated = (\d)")


class RequestFacts:
    def __init__(self) -> None:
        self._requests: dict[int, LoggedRequest] = {}
        self._taken: dict[int, LoggedRequest] = {}
        self._final_context: dict[int, int] = {}
        self._last_task: int | None = None

    def add(self, message: str) -> bool:
        """Whether the message was one about a request."""
        if found := _SLOT.match(message):
            slot, task, message = int(found[1]), int(found[2]), found[3]
            request = self._requests.get(task) or LoggedRequest(task, slot)
        elif self._last_task is not None and _TIMING.match(message):  # on lines of their own
            request = self._requests[self._last_task]
        else:
            return False
        self._last_task = request.task
        self._requests[request.task] = self._with_prompt_size(self._updated(request, message))
        if len(self._requests) > MOST_REQUESTS:
            oldest = next(iter(self._requests))
            for table in (self._requests, self._taken, self._final_context):
                table.pop(oldest, None)
        return True

    def take_changed(self) -> list[LoggedRequest]:
        changed = [r for task, r in self._requests.items() if r != self._taken.get(task)]
        self._taken = dict(self._requests)
        return changed

    def _updated(self, request: LoggedRequest, message: str) -> LoggedRequest:
        if found := _TIMING.match(message):
            seconds, tokens = to_float(found[2]) / 1000, int(found[3])
            if not found[1]:
                return replace(request, decoded_tokens=tokens, decode_s=seconds)
            return replace(
                request, prefilled_tokens=tokens, prefill_s=seconds, prefill_progress=1.0
            )
        if found := _RELEASE.match(message):
            if found[2] == "0":
                self._final_context[request.task] = int(found[1])
            return replace(request, finished=True)
        if found := _PROMPT.match(message):
            return replace(request, prompt_tokens=int(found[1]))
        if found := _PROGRESS.match(message):
            return replace(
                request,
                prefilled_tokens=int(found[1]),
                prefill_progress=min(to_float(found[2]), 1.0),
                prefill_s=to_float(found[3]),
            )
        if (found := _POSITION.match(message)) and request.prompt_tokens:
            return _at_position(request, min(int(found[1]), request.prompt_tokens))
        return request

    def _with_prompt_size(self, request: LoggedRequest) -> LoggedRequest:
        """Newer builds leave it out by default, but the context that remains gives it away."""
        context = self._final_context.get(request.task)
        if request.prompt_tokens or not (context and request.decoded_tokens):
            return request
        prompt = context - (request.decoded_tokens - 1)  # the last token is never fed back
        if request.prefilled_tokens is None or prompt < request.prefilled_tokens:
            return request
        return replace(
            request, prompt_tokens=prompt, cached_tokens=prompt - request.prefilled_tokens
        )


def _at_position(request: LoggedRequest, position: int) -> LoggedRequest:
    if request.prefill_s is not None:  # the timed lines have taken over
        return request
    cached = position if request.cached_tokens is None else request.cached_tokens
    return replace(
        request,
        cached_tokens=cached,
        prefilled_tokens=max(position - cached, 0),
        prefill_progress=position / (request.prompt_tokens or 1),
    )
