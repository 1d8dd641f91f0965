"""`rollyard server`: the operations, over HTTP."""
