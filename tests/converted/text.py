"""The text that all three programs read, in a vocabulary with a token for each byte."""

CHUNKS = 2
CHUNK_LEN = 64
TEXT = (
    "Five_quick_zebras_jumped_over_the_wall;_12_of_them_(or_was_it_30?)_came_back._"
    "WHY_DID_SIX_BIG_FOXES_VEX_MY_PACK?_Nobody_knows!_[4+5=9]_{7*8=56}"
)
# The bytes, then the special tokens, and then unused ones.
VOCABULARY_LEN = 288
UNKNOWN, BOS, EOS = 256, 257, 258


def chunks() -> list[list[int]]:
    """Cut the text as llama.cpp does, which puts BOS in place of a chunk's first token."""
    tokens = [BOS, *TEXT.encode()]
    starts = range(0, CHUNKS * CHUNK_LEN, CHUNK_LEN)
    return [[BOS, *tokens[start + 1 : start + CHUNK_LEN]] for start in starts]
