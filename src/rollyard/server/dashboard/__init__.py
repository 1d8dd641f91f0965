"""Pages for people, rendered on the server from the same operations as the API."""
