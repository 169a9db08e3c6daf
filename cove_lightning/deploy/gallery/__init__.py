"""Search among enrolled identities, at a guaranteed rate of false matches."""
