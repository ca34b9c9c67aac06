"""Random programs whose fused and unfused runs must agree. docs/testing.md describes them."""
