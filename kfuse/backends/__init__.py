"""The devices, `cuda`, `cpu` and `sim`, behind one interface."""
