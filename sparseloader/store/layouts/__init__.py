"""How a store keeps its rows: one interface, plain and packed, and how each is built."""
