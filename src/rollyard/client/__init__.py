"""The SDK: the operations, in this process or over HTTP, and the few workflows that take more than one."""
