"""What the server tells of each request: its timings, its line in the log and its row on the page."""
