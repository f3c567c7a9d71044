"""Lazy views: the steps that users chain, and how they fold into the one form."""
