"""The store folder, format 1. docs/format.md describes it, and every later version must open it."""
