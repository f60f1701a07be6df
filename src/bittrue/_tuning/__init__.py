"""`bittrue tune`: search mixed-precision recipes for the cheapest model that meets an accuracy goal."""
