"""A hole is a call that is recorded during the shared render, and run for every response."""
