"""The built-in backends. The front end finds them through entry points, as it does a vendor's."""
