"""A streamed body is made after the handler has returned, yet can show what its view loaded."""

from collections.abc import AsyncIterator, Iterator

from django.http import FileResponse, StreamingHttpResponse

from django_stampede.core.capture import Capture, capturing


def keep_reading(response: object, capture: Capture) -> None:
    """Have each chunk made as part of the request."""
    # A file shows no rows, and the server could no longer send a wrapped one by itself.
    if isinstance(response, StreamingHttpResponse) and not isinstance(response, FileResponse):
        body = response.streaming_content
        response.streaming_content = (
            _achunks(body, capture) if isinstance(body, AsyncIterator) else _chunks(body, capture)
        )


def _chunks(body: Iterator[bytes], capture: Capture) -> Iterator[bytes]:
    while True:
        with capturing(capture):
            chunk = next(body, None)
        if chunk is None:
            return
        yield chunk


async def _achunks(body: AsyncIterator[bytes], capture: Capture) -> AsyncIterator[bytes]:
    while True:
        with capturing(capture):
            chunk = await anext(body, None)
        if chunk is None:
            return
        yield chunk
