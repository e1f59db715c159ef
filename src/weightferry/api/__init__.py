"""The public functions. They join formats to the engine and handle no bytes themselves."""
