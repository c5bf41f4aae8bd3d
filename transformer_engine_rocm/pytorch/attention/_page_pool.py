"""Which pages of a paged KV cache belong to which sequence."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor


class PagePool:
    """`table` is on the host, with a row for each sequence of the step. It widens as they grow."""

    def __init__(self, count: int, size: int, max_sequences: int) -> None:
        self.count, self.size = count, size
        self.table = torch.zeros(max_sequences, 1, dtype=torch.int32, device="cpu")
        self._free = list(reversed(range(count)))
        self._held: dict[Hashable, list[int]] = {}

    def check_room(self, lengths: Mapping[Hashable, int]) -> None:
        needed = sum(map(self.pages_for, lengths.values()))
        if needed > self.count:
            raise ValueError(
                f"step_dict needs {needed} pages of {self.size} tokens; "
                f"expected at most total_num_pages, {self.count}"
            )

    def assign(self, lengths: Mapping[Hashable, int]) -> Tensor | None:
        """Gives these sequences room and frees the rest. Returns the table in use if it changed."""
        needed = {sequence: self.pages_for(length) for sequence, length in lengths.items()}
        previous = self._held
        previous_rows = {sequence: row for row, sequence in enumerate(previous)}
        for sequence, pages in previous.items():
            if len(pages) > (kept := needed.get(sequence, 0)):
                self._free += pages[kept:]
                del pages[kept:]
        self._held = {sequence: previous.get(sequence, []) for sequence in lengths}
        widest = max(needed.values(), default=0)
        if widest > self.table.shape[1]:
            with torch.inference_mode(False):
                self.table = torch.nn.functional.pad(self.table, (0, widest))
        has_changed = False
        for row, (sequence, pages) in enumerate(self._held.items()):
            missing = needed[sequence] - len(pages)
            if missing or previous_rows.get(sequence) != row:
                pages += [self._free.pop() for _ in range(missing)]
                self.table[row, : len(pages)] = self.table.new_tensor(pages)
                has_changed = True
        return self.table[: len(lengths), :widest] if has_changed else None

    def pages_for(self, length: int) -> int:
        return -(-length // self.size)
