"""A mixture of experts: the router, the sort of its pairs by expert, and the experts themselves."""
