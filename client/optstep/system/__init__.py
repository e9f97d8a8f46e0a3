"""Operating system and interpreter facilities."""
