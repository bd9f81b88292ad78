"""Where experts are kept, which of them the device holds, and the order in which a layer runs them."""
