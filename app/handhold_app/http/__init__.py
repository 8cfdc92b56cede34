"""The routes, and what stands between them and the socket."""
