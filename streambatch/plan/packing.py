"""Old forms, until their users have switched."""

PIECE_SHIFT = 40
PLACE_MASK = (1 << PIECE_SHIFT) - 1
