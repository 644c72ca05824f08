"""How CSA spells pieces and sides."""

import re

PIECE_NAMES = ("", *re.findall("..", "FUKYKEGIKAHIKIOUTONYNKNGUMRY"))
"""By piece kind."""
SIGNS = "+-"
"""Black's, then White's."""
