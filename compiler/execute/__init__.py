"""Running the graph in torch, whichever front end it came from."""
