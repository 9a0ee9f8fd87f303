"""One request for each cell, for a server that offers chat alone."""
