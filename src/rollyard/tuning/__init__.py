"""Searching a space of parameters, as a gym in which one step is one whole job."""
