"""The table of options, from which the flags and the checks of plain values are derived. It imports nothing heavy."""
