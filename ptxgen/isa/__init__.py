"""Facts about PTX, as data: targets and their limits, types, instruction forms and where each exists."""
