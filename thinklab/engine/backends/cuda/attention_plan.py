"""Cuts a step's attention into blocks. This runs on the host, outside the graph.

Rows with many new tokens go to the prefill kernel. The others go to the decode kernel, which splits their keys.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, Step
from thinklab.ops.kernels import ceil_div

CHUNK_PAGES = 32  # with deterministic=True, each stretch of this many pages gives a partial result of its own
TILE, MOST_TILES = 16, 3  # the queries of a tile, and the tiles of a block of the decode kernel
WORK_FIELDS, MEMBER_FIELDS = 8, 4  # of that kernel's `Work` and `Member`

_PREFILL_QUERIES = 64  # of a block of the prefill kernel
_FEW_TOKENS = 2 * PAGE  # a fork that has just been admitted has no more, but it has many keys
_WARPS_AT_ONCE, _WARPS_WITH_LARGE_HEADS = 12, 8  # on one multiprocessor, as the decode kernel's registers allow
_FEWEST_PAGES = 4  # of a split: one for each strand
_FEWEST_SHARED = 16  # pages: sharing fewer is not worth another split
_GOOD_PAGES, _MOST_WAVES = 24, 4  # further waves of blocks even out the work, if their splits stay this long
_GOOD_PAGES_WITH_DRAFTS = 96  # a block of many queries is slow to start and to end


def block_warps(tiles: int) -> int:
    """Of the decode kernel: its `STRANDS` for each tile."""
    return 4 if tiles == 1 else 2 * tiles


class AttentionPlan(NamedTuple):
    prefill_work: np.ndarray  # (request, first query) of each block
    decode_work: np.ndarray
    members: np.ndarray

    @property
    def merges(self) -> bool:
        return bool((self.members[:, 2] > 1).any())


class _Spans(NamedTuple):
    """Stretches of pages, each with the queries that read it."""

    row: np.ndarray  # whose page table names the pages
    request: np.ndarray  # the same, or -1 where several share them
    first_page: np.ndarray
    end_page: np.ndarray
    first_query: np.ndarray
    queries: np.ndarray


class AttentionPlanner:
    def __init__(self, config: ModelConfig, multiprocessors: int, deterministic: bool, tiles: int) -> None:
        self._deterministic, self._block = deterministic, tiles * TILE
        self._group = config.heads // config.kv_heads
        warps = _WARPS_WITH_LARGE_HEADS if config.head_dim > 128 else _WARPS_AT_ONCE
        self._wave = max(warps // block_warps(tiles) * multiprocessors // config.kv_heads, 1)
        self._most_splits = (_MOST_WAVES + 1) * self._wave  # the one more is for blocks that are cut finer

    def most_work(self, rows: int, tokens: int) -> tuple[int, int]:
        """The longest lists of prefill work and of decode work."""
        unsplit = 2 * rows + tokens * self._group // self._block
        return rows + tokens * self._group // _PREFILL_QUERIES, self.padded(unsplit + self._most_splits)

    def most_slots(self, tokens: int) -> int:
        """Of partial results. A token has more than one only if it has been split, or if it shares pages."""
        return 2 * (self._most_splits * self._block // self._group + tokens)

    def padded(self, work: int) -> int:
        """One of a few lengths for a list of decode work, so that steps can share a graph."""
        waves = ceil_div(work, self._wave)
        grain = 1 << max(waves.bit_length() - 3, 0)
        return ceil_div(waves, grain) * grain * self._wave

    def plan(self, step: Step, first_token: np.ndarray, width: int = 1) -> AttentionPlan:
        """With a `width`, each row of a burst has that many places, which `place_drafts` fills anew in each pass."""
        split = np.full(len(step.lengths), self._deterministic) | (step.lengths <= _FEW_TOKENS)
        return AttentionPlan(
            self._prefill(step, np.where(split, 0, step.lengths)),
            *self._decode(step, np.flatnonzero(split), first_token * width, width),
        )

    def _prefill(self, step: Step, lengths: np.ndarray) -> np.ndarray:
        """Those with the most keys come first."""
        rows, tiles = _number(-(-lengths * self._group // _PREFILL_QUERIES))
        first_query = tiles * _PREFILL_QUERIES
        order = np.argsort(-(step.starts[rows] + first_query // self._group), kind="stable")
        return np.stack([rows, first_query], axis=1)[order]

    def _decode(self, step: Step, rows: np.ndarray, first_token: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
        if not len(rows):
            return np.empty((0, WORK_FIELDS), int), np.empty((0, MEMBER_FIELDS), int)
        settled = np.where(step.prefill, 0, step.starts // PAGE)  # a prefill row may share pages of this very step
        growth = np.clip(step.remaining, 1, step.burst * width) - 1
        pages = -(-(step.starts + step.lengths + growth) // PAGE)
        queries = step.lengths * width * self._group
        shared = np.zeros(len(rows), int)  # pages that each row reads together with its family
        family = np.arange(len(rows))  # the place of its family's first row
        if not self._deterministic:
            order, family, shared = _families(step.page_table[rows], settled[rows], queries[rows], self._block)
            rows = rows[order]
        first_query = np.cumsum(queries[rows]) - queries[rows]
        eldest = np.unique(family[shared > 0])
        together = np.bincount(family, queries[rows]).astype(int)[eldest]
        own = rows, rows, shared, pages[rows], first_query, queries[rows]
        common = rows[eldest], np.full(len(eldest), -1), 0 * eldest, shared[eldest], first_query[eldest], together
        spans = _Spans(*map(np.concatenate, zip(own, common, strict=True)))

        good_pages = _GOOD_PAGES_WITH_DRAFTS if width > 1 else _GOOD_PAGES
        span, split, first, end = (
            self._cut_at_chunks(spans) if self._deterministic else self._cut_evenly(spans, good_pages)
        )
        splits = np.bincount(span)
        before = np.zeros(len(splits), int)  # a row's splits of shared pages come before its own
        before[eldest] = splits[len(rows) :]
        before[: len(rows)] = before[family]
        owner, token = _number(step.lengths[rows] * width)
        counts = (before + splits)[owner]
        slots = np.where(counts > 1, counts, 0)
        token += first_token[rows][owner]
        members = np.stack([token, np.cumsum(slots) - slots, counts, token], axis=1)

        each, block = _number(-(-spans.queries[span] // self._block))
        span, split, first, end = span[each], split[each], first[each], end[each]
        skipped = block * self._block
        row, count = spans.row[span], np.minimum(spans.queries[span] - skipped, self._block)
        # A block needs no key beyond its last token.
        last = step.starts[row] + (skipped + count - 1) // self._group
        end = np.where(step.prefill[row], np.minimum(end, last // PAGE + 1), end)
        fields = spans.first_query[span] + skipped, count, before[span] + split, settled[row]
        work = np.stack([row * step.page_table.shape[1], spans.request[span], first, end, *fields], axis=1)
        # Long blocks go first, so that short ones fill the end. Those of the same pages go together, and meet in L2.
        order = np.lexsort((step.page_table[row, np.maximum(end - 1, 0)], -np.frexp(np.maximum(end - first, 0))[1]))
        return work[order], members

    def _cut_evenly(self, spans: _Spans, good_pages: int) -> tuple[np.ndarray, ...]:
        """Each split's span, its number in that, and its pages."""
        pages, tiles = spans.end_page - spans.first_page, -(-spans.queries // self._block)
        share = ceil_div(int(pages @ tiles), self._wave)  # of each place on the card
        wanted = min(max(share // good_pages, 1), _MOST_WAVES) * self._wave
        sizes = range(_FEWEST_PAGES, max(int(pages.max()), _FEWEST_PAGES) + 1)
        fits = bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda size: -(-pages // size) @ tiles <= wanted)
        # Even where short rows alone fill the waves, a long one must not be left to end last.
        splits = -(-pages // min(sizes[fits], max(ceil_div(share, 2), 2 * good_pages)))
        # A few blocks beyond the last full wave would run on a nearly empty card, so they are cut finer.
        waves, left = divmod(int(splits @ tiles), self._wave)
        if waves and left:
            order = np.argsort(pages / splits, kind="stable")
            last = order[: np.cumsum((splits * tiles)[order]).searchsorted(left) + 1]
            finer = splits[last] * (self._wave // int(splits[last] @ tiles[last]))
            splits[last] = np.maximum(np.minimum(finer, pages[last] // _FEWEST_PAGES), splits[last])
        span, split = _number(splits)
        first, end = (spans.first_page[span] + pages[span] * edge // splits[span] for edge in (split, split + 1))
        return span, split, first, end

    def _cut_at_chunks(self, spans: _Spans) -> tuple[np.ndarray, ...]:
        """The same, where every split but the first is one chunk. The first has as few as the room allows."""
        chunks, tiles = -(-spans.end_page // CHUNK_PAGES), -(-spans.queries // self._block)
        loose = np.where(spans.queries > _FEW_TOKENS * self._group, 0, chunks)  # a long prefill fills the card anyway
        room = _MOST_WAVES * self._wave
        sizes = range(1, int(chunks.max()) + 1)
        size = sizes[bisect_left(sizes, True, key=lambda size: np.maximum(loose - size, 0) @ tiles <= room)]
        splits = 1 + np.maximum(loose - size, 0)
        span, split = _number(splits)
        end = chunks[span] - (splits[span] - 1 - split)
        first = np.where(split, end - 1, 0)
        return span, split, first * CHUNK_PAGES, np.minimum(end * CHUNK_PAGES, spans.end_page[span])


def _families(table: np.ndarray, settled: np.ndarray, queries: np.ndarray, block: int) -> tuple[np.ndarray, ...]:
    """Groups rows that begin with the same pages, as many as a `block` of queries has room for.

    Returns an order of the rows, and in that order the place of each one's first relative, and the pages they share.
    """
    count = len(table)
    order, family, shared = np.arange(count), np.arange(count), np.zeros(count, int)
    marks = table[settled >= _FEWEST_SHARED, _FEWEST_SHARED - 1 : _FEWEST_SHARED]
    if len(np.unique(marks)) == len(marks):
        return order, family, shared
    order = np.argsort(np.ascontiguousarray(table).view(f"V{table[0].nbytes}")[:, 0])
    table, settled, ends = table[order], settled[order], np.cumsum([0, *queries[order]]).tolist()
    differs = np.pad(table[1:] != table[:-1], ((0, 0), (0, 1)), constant_values=True).argmax(axis=1)
    common = np.minimum(differs, np.minimum(settled[1:], settled[:-1]))
    # The closest kin join first, and only if fewer pages are read that way.
    for link in np.argsort(-common, kind="stable")[: np.count_nonzero(common >= _FEWEST_SHARED)].tolist():
        first, end = family[link], family.searchsorted(link + 1, "right")
        saved = (link - first) * shared[link] + (end - link - 2) * shared[link + 1]
        if ends[end] - ends[first] <= block and (end - first - 1) * common[link] > saved:
            family[first:end], shared[first:end] = first, common[link]
    return order, family, shared


def _number(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index as often as its count, and beside it 0, 1, 2..."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
