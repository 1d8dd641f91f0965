"""Finding out why a run would not learn, before it starts and while it goes."""
