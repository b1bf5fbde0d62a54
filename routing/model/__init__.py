"""What the router believes of the fleet and its traffic, and how replies correct it."""
