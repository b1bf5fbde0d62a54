"""The real router in virtual time, in front of modelled engines and synthetic traffic."""
