"""Allocations and views, the address map, and memory that crosses to and from other libraries."""
