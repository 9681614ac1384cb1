"""Settings, each declared once, and the recipes that fill them."""
