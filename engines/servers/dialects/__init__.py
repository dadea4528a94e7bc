"""One file for each kind of server. core/server_kinds.py registers them."""
