"""Draw a forest's fixed trees from its columns. Fleets with the same columns get the same trees."""

import random

from protocol.model.encoder import Schema
from protocol.model.partitions import Cut, Partition, is_port

TREES, LEAVES = 32, 128
_SEED = 31  # chosen on validation rows, as the shape below was
_COLUMNS = 2  # numeric ones in a tree
_WIDEST = 36  # of the bins, in levels of the grid: four and a half octaves
_WORD_CHANCE = 0.4  # that a tree tells the words of a categorical column apart


def draw(schema: Schema) -> list[Partition]:
    """Columns are dealt like cards, so that each is used about as often as any other."""
    chance = random.Random(_SEED).random  # the only method whose results Python keeps stable
    deck: list[int] = []
    exact_next = {column: True for column, name in enumerate(schema.numeric) if is_port(name)}

    def deal(count: int) -> list[int]:
        hand: list[int] = []
        while len(hand) < min(count, len(schema.numeric)):
            if set(deck) <= set(hand):
                deck.extend(sorted(range(len(schema.numeric)), key=lambda _: chance()))
            hand.append(next(column for column in deck if column not in hand))
            deck.remove(hand[-1])
        return hand

    def factor() -> int:
        return int(chance() * 2**53) | 1

    def cut(column: int) -> Cut:
        """A port keeps its value in every second tree that it is dealt to."""
        if column in exact_next:
            exact_next[column] = not (is_exact := exact_next[column])
            if is_exact:
                return Cut(column, 0, 0, factor())
        width = round(_WIDEST ** chance())
        return Cut(column, width, int(chance() * width), factor())

    return [
        Partition(
            [cut(column) for column in deal(_COLUMNS)],
            [factor() if chance() < _WORD_CHANCE else 0 for _ in schema.categorical],
        )
        for _ in range(TREES)
    ]
