"""The means by which a dialect maps to the neutral model. Each mapping runs both ways."""
