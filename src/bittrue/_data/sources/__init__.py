"""Find the user's samples, and turn each kind of source into a table with a column for each input."""
