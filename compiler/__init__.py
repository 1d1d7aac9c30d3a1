"""The graph, its channel groups, plans, the cost model and the search."""
