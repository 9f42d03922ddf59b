"""The checking simulator: it lowers the IR to Python and runs it on a model of the card and its task runtime."""
