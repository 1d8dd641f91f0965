"""The boundary with an author's code: every tool, reward, constraint, world, agent and task function is called here.

Whatever that code raises, returns or leaves running, the caller gets a checked value, an `AuthorError` or its timeout.
`calls.py` is the way in.
"""
