"""Integer sets and relations, and the budgets that bound the work on them."""
