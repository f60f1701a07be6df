"""Save and load a prepared module's `state_dict`."""
