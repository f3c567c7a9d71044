"""`CSRStore`: its layouts, lazy views and annotations."""
