"""The search for more precision, which a default run and `tune` share."""
