"""A module as the value of a name."""
