"""The path of every call: router, then the autograd Function or a registered op, then a backend."""
