"""Version 1 of the saved module: one traced graph, with its weights and the calls that it takes.

It is only read. Its pickles name `module`, `graph_module`, `executable`, `interface` and `trees` in
`normfuse.frontends.torch`, so those names stay, and lead here.
"""
