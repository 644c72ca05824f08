"""A set of whole numbers that is small when most of them lie in unbroken runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Span = tuple[int, int]
"""The numbers from the first up to, but not including, the second."""


class Spans:
    """Iterating gives its spans in order, none touching another."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []  # where a span begins, ends, begins and so on
        for span in spans:
            self.add(span)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def add(self, span: Span) -> None:
        """Put the span's numbers in."""
        self._paint(span, inside=True)

    def remove(self, span: Span) -> None:
        """Take the span's numbers out."""
        self._paint(span, inside=False)

    def within(self, span: Span) -> Iterator[Span]:
        """The parts of `span` that are in the set."""
        return self._parts(span, inside=True)

    def gaps(self, span: Span) -> Iterator[Span]:
        """The parts of `span` that are not in the set."""
        return self._parts(span, inside=False)

    def _paint(self, span: Span, inside: bool) -> None:
        if span[0] < span[1]:
            low, high = bisect_left(self._edges, span[0]), bisect_right(self._edges, span[1])
            ends = zip(span, (low, high), strict=True)
            self._edges[low:high] = [edge for edge, index in ends if index % 2 != inside]

    def _parts(self, span: Span, inside: bool) -> Iterator[Span]:
        (first, end), edges = span, self._edges
        index = bisect_right(edges, first)
        while first < end:
            edge = min(edges[index], end) if index < len(edges) else end
            if index % 2 == inside:
                yield first, edge
            first, index = edge, index + 1


def total(spans: Iterable[Span]) -> int:
    """How many numbers there are in spans that do not overlap."""
    return sum(end - first for first, end in spans)
