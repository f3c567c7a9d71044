"""Reading: from any source to canonical row blocks, and on to a store or a folder."""
