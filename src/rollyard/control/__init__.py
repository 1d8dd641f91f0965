"""The operations: deploy, lease, queue, supervise, grant access. Each is written once, for here and for HTTP."""
