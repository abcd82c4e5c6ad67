"""What rewrites recognise their patterns with, and how they judge whether one pays."""
