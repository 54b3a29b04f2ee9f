"""Facts that flow over the graph, on one small solver."""
