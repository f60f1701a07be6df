"""The accuracy steps. Each is a function from one state to the next, described by a `Step`."""
